//! Serves the listeners that sandboxes lend to the gateway.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::watch;

use crate::doors::Doors;
use crate::identity::Actor;
use crate::pipeline::Gateway;
use crate::sandbox::attach::{SERVING, at_short_path, socket};
use crate::sandbox::handover::receive_socket;

/// Where a sandbox's connections lead.
#[derive(Clone)]
pub struct Outlet {
    pub gateway: Arc<Gateway>,
    pub doors: Arc<Doors>,
}

/// The gateway's end. It counts the runs that are attached.
pub struct Attachments(watch::Sender<usize>);

impl Attachments {
    pub fn listen(outlet: Outlet) -> io::Result<Self> {
        let path = socket(&outlet.gateway.config.sandbox());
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
        served = serve(listener, actor.in_sandbox(), outlet) => served,
        _ = run.read_u8() => Ok(()),
    }
}

/// Serves a sandbox's listener as `actor`, until this is dropped or the gateway stops.
pub async fn serve(listener: OwnedFd, actor: Actor, outlet: &Outlet) -> io::Result<()> {
    let Outlet { gateway, doors } = outlet;
    let actor = Arc::new(actor);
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
