//! Serves the listening sockets that sandboxes lend to the gateway, each as one actor.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};

use super::Listener;
use crate::identity::Actor;
use crate::model::Door;
use crate::pipeline::Credential;
use crate::sandbox::attach::{SERVING, at_short_path, socket};
use crate::sandbox::{self, handover::receive_socket};
use crate::upstream::mcp::ConfinedServer;

const FIRST_RUN_WITHIN: Duration = Duration::from_secs(30);
const LONGEST_TOKEN: u64 = 32 << 10;

/// Counts the `tollhouse run` commands that are attached.
pub struct Attachments(watch::Sender<usize>);

impl Listener {
    /// Lets `tollhouse run` attach through a socket in the state folder.
    pub fn accept_runs(self: &Arc<Self>, settings: &sandbox::Settings) -> io::Result<Attachments> {
        let path = socket(settings);
        // This process holds the agents' port, so whoever left the file is gone.
        let _ = std::fs::remove_file(&path);
        let socket = at_short_path(&path, |path| UnixListener::bind(path))?;
        let runs = watch::Sender::new(0);
        self.gateway
            .shutdown()
            .spawn_until_finished(self.clone().keep_accepting_runs(socket, runs.clone()));
        Ok(Attachments(runs))
    }

    async fn keep_accepting_runs(
        self: Arc<Self>,
        mut socket: UnixListener,
        runs: watch::Sender<usize>,
    ) {
        let shutdown = self.gateway.shutdown();
        let accept = axum::serve::Listener::accept;
        while let Some((run, _)) =
            shutdown.draining().run_until_cancelled(accept(&mut socket)).await
        {
            let listener = self.clone();
            let runs = runs.clone();
            runs.send_modify(|runs| *runs += 1);
            shutdown.spawn_call(async move {
                if let Err(error) = listener.serve_run(run).await {
                    tracing::debug!("a run has left: {error}");
                }
                runs.send_modify(|runs| *runs -= 1);
            });
        }
    }

    async fn serve_run(self: Arc<Self>, run: UnixStream) -> io::Result<()> {
        let socket = receive_socket(&run).await?;
        let mut run = BufReader::new(run);
        let mut token = String::new();
        (&mut run).take(LONGEST_TOKEN).read_line(&mut token).await?;
        let actor =
            match self.gateway.identify(Door::Proxy, Credential::Token(token.trim_end())).await {
                Ok(actor) => actor,
                Err(refusal) => {
                    return run.write_all(format!("{}\n", refusal.reason).as_bytes()).await;
                }
            };
        run.write_all(SERVING.as_bytes()).await?;
        tokio::select! {
            served = self.serve_sandbox(socket, actor.in_sandbox()) => served,
            _ = run.read_u8() => Ok(()),
        }
    }

    /// Serves the requests that confined stdio servers make themselves.
    pub fn accept_servers(self: &Arc<Self>, mut servers: mpsc::Receiver<ConfinedServer>) {
        let listener = self.clone();
        self.gateway.shutdown().spawn_until_finished(async move {
            while let Some(ConfinedServer { socket, actor, mut running }) = servers.recv().await {
                let served = listener.clone().serve_sandbox(socket, actor);
                listener.gateway.shutdown().spawn_call(async move {
                    tokio::select! {
                        _ = served => {}
                        () = running.closed() => {}
                    }
                });
            }
        });
    }

    /// Until this is dropped, or the shutdown begins.
    async fn serve_sandbox(self: Arc<Self>, socket: OwnedFd, actor: Actor) -> io::Result<()> {
        let socket = std::net::TcpListener::from(socket);
        socket.set_nonblocking(true)?;
        self.accept_all(TcpListener::from_std(socket)?, None, Some(Arc::new(actor))).await;
        Ok(())
    }
}

impl Attachments {
    /// Resolves when the last run has left, or none has come in good time.
    pub async fn all_gone(&self) {
        let mut runs = self.0.subscribe();
        if *runs.borrow() == 0 {
            let _ = tokio::time::timeout(FIRST_RUN_WITHIN, runs.changed()).await;
        }
        let _ = runs.wait_for(|runs| *runs == 0).await;
    }
}
