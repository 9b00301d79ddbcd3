//! How `tollhouse run` lends its sandbox's listener to a running gateway.
//!
//! It connects to a socket in the state folder and sends the listener with a fresh token. The
//! gateway serves that listener as the token's actor for as long as the connection stays open,
//! so the identity lasts exactly as long as the run.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::watch;

use super::handover::{receive_socket, send_socket};
use crate::config::Config;
use crate::egress::Doors;
use crate::identity::Actor;
use crate::pipeline::Gateway;

const SERVING: &str = "serving\n";

/// Where a sandbox's connections lead.
#[derive(Clone)]
pub struct Outlet {
    pub gateway: Arc<Gateway>,
    pub doors: Arc<Doors>,
}

/// The gateway's end. It counts the runs that are attached.
pub struct Attachments(watch::Sender<usize>);

/// A run's end, attached until it is dropped.
pub struct Attachment(BufReader<UnixStream>);

/// Replicas may share a state folder, but not an address.
fn socket(config: &Config) -> PathBuf {
    config.state().join(format!("attach-{}", config.listen.agents))
}

/// A socket's path may have only 107 bytes, so this reaches it through its open folder.
pub(super) fn at_short_path<T>(
    path: &Path,
    open: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    open(&short.join(path.file_name().unwrap_or_default()))
}

impl Attachments {
    pub fn listen(outlet: Outlet) -> io::Result<Self> {
        let path = socket(&outlet.gateway.config);
        // This process holds the agents' port, so whoever left the file is gone.
        let _ = std::fs::remove_file(&path);
        let mut listener = at_short_path(&path, |path| UnixListener::bind(path))?;
        let runs = watch::Sender::new(0);
        let counted = runs.clone();
        tokio::spawn(outlet.gateway.stopping.clone().run_until_cancelled_owned(async move {
            loop {
                let (run, _) = axum::serve::Listener::accept(&mut listener).await;
                let (outlet, runs) = (outlet.clone(), counted.clone());
                runs.send_modify(|runs| *runs += 1);
                tokio::spawn(async move {
                    if let Err(error) = serve_run(run, &outlet).await {
                        tracing::debug!("a run has left: {error}");
                    }
                    runs.send_modify(|runs| *runs -= 1);
                });
            }
        }));
        Ok(Self(runs))
    }

    /// Resolves when the last run has left, or none has come in good time.
    pub async fn deserted(&self) {
        let mut runs = self.0.subscribe();
        if *runs.borrow() == 0 {
            let _ = tokio::time::timeout(std::time::Duration::from_secs(30), runs.changed()).await;
        }
        let _ = runs.wait_for(|runs| *runs == 0).await;
    }
}

async fn serve_run(run: UnixStream, outlet: &Outlet) -> io::Result<()> {
    let listener = receive_socket(&run).await?;
    let mut run = BufReader::new(run);
    let mut token = String::new();
    (&mut run).take(32 << 10).read_line(&mut token).await?;
    let actor = match outlet.gateway.identity.verify(token.trim_end()).await {
        Ok(actor) => actor,
        Err(refusal) => return run.write_all(format!("{}\n", refusal.reason).as_bytes()).await,
    };
    run.write_all(SERVING.as_bytes()).await?;
    tokio::select! {
        served = serve(listener, Actor::clone(&actor), outlet) => served,
        _ = run.read_u8() => Ok(()),
    }
}

/// Serves a sandbox's listener as `actor`, until this is dropped or the gateway stops.
pub(super) async fn serve(listener: OwnedFd, actor: Actor, outlet: &Outlet) -> io::Result<()> {
    let Outlet { gateway, doors } = outlet;
    let actor = Arc::new(Actor { expires: Timestamp::MAX, ..actor });
    let listener = std::net::TcpListener::from(listener);
    listener.set_nonblocking(true)?;
    let mut listener = TcpListener::from_std(listener)?;
    // axum's `accept` waits out errors such as a full table of files.
    let accept = axum::serve::Listener::accept;
    while let Some((stream, _)) = gateway.stopping.run_until_cancelled(accept(&mut listener)).await
    {
        let _ = stream.set_nodelay(true);
        gateway.tasks.spawn(doors.clone().serve(stream, Some(actor.clone())));
    }
    Ok(())
}

impl Attachment {
    /// Fails if no gateway runs with this config.
    pub fn connect(config: &Config) -> io::Result<Self> {
        let stream =
            at_short_path(&socket(config), |path| std::os::unix::net::UnixStream::connect(path))?;
        stream.set_nonblocking(true)?;
        Ok(Self(BufReader::new(UnixStream::from_std(stream)?)))
    }

    pub async fn lend(&mut self, listener: BorrowedFd<'_>, token: &str) -> io::Result<()> {
        send_socket(self.0.get_ref().as_fd(), listener)?;
        self.0.write_all(format!("{token}\n").as_bytes()).await?;
        let mut answer = String::new();
        self.0.read_line(&mut answer).await?;
        if answer == SERVING { Ok(()) } else { Err(io::Error::other(answer)) }
    }

    /// Resolves when the gateway has gone.
    pub async fn lost(&mut self) {
        let _ = self.0.read_u8().await;
    }
}
