//! Serves the listening sockets that sandboxes lend to the gateway, each as one actor.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{broadcast, mpsc, watch};

use super::{Entrance, Listener};
use crate::identity::Actor;
use crate::model::Door;
use crate::model::run::HoldNotice;
use crate::net::capture::{SANDBOX_ADDRESS, answer_queries, into_async};
use crate::pipeline::Credential;
use crate::sandbox::attach::{Attachment, Request, at_short_path, socket};
use crate::sandbox::{self, handover::Sockets};
use crate::upstream::mcp::ConfinedServer;

const RELOAD_WITHIN: Duration = Duration::from_secs(5);
const FIRST_RUN_WITHIN: Duration = Duration::from_secs(30);

/// Counts the `tollhouse run` commands that are attached, or have left holds open.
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
        let mut run = Attachment::new(run);
        // A run may stay connected for long before it asks for anything.
        let asked =
            self.gateway.shutdown().unless_draining(Duration::from_millis(100), run.receive());
        let Some((Request { token, report, credentials, rules }, sockets)) =
            asked.await.transpose()?
        else {
            return Ok(());
        };
        let actor = match self.gateway.identify(Door::Proxy, Credential::Token(&token)).await {
            Ok(actor) => actor,
            Err(refusal) => return run.answer(&Err(refusal.reason.clone())).await,
        };
        if let Some(report) = report {
            let recorded = self.gateway.record_run(&actor, report).await;
            return run.answer(&recorded.map_err(|error| error.to_string())).await;
        }
        let sockets = sockets.ok_or(io::ErrorKind::InvalidInput)?;
        let has_ended = Arc::new(AtomicBool::new(false));
        let actor = actor.in_run(has_ended.clone());
        let _loan = match self.gateway.secrets().borrow_from(&actor, credentials) {
            Ok(loan) => loan,
            Err(why) => return run.answer(&Err(why)).await,
        };
        run.answer(&Ok(None)).await?;
        if let Some(hash) = rules {
            let mut in_force = self.gateway.watch_rules();
            // They may have been edited again since.
            let _ = tokio::time::timeout(RELOAD_WITHIN, in_force.wait_for(|it| it.hash() == hash))
                .await;
        }
        let (gateway, id) = (self.gateway.clone(), actor.id.clone());
        let attend = async {
            let holds = gateway.watch_holds_of_runs();
            tokio::select! {
                served = self.serve_sandbox(sockets, actor) => return served,
                () = pass_on_holds(&mut run, &id, holds) => has_ended.store(true, Ordering::Relaxed),
            }
            // Approvers may yet have its calls sent, with the keys that it lent.
            let closed = gateway.holds_closed(&id);
            gateway.shutdown().draining().run_until_cancelled(closed).await;
            Ok(())
        };
        let attended = tokio::select! {
            attended = attend => attended,
            never = gateway.keep_vouching_for_loan(&id) => match never {},
        };
        gateway.stop_vouching_for_loan(&id).await;
        attended
    }

    /// Serves the requests that confined stdio servers make themselves.
    pub fn accept_servers(self: &Arc<Self>, mut servers: mpsc::Receiver<ConfinedServer>) {
        let listener = self.clone();
        self.gateway.shutdown().spawn_until_finished(async move {
            while let Some(ConfinedServer { sockets, actor, mut running }) = servers.recv().await {
                let served = listener.clone().serve_sandbox(sockets, actor);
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
    pub async fn serve_sandbox(self: Arc<Self>, sockets: Sockets, actor: Actor) -> io::Result<()> {
        let Sockets { proxy, capture } = sockets;
        let actor = Arc::new(actor);
        let mut entrances = vec![(into_async(proxy)?, Entrance::Sandbox(actor.clone()))];
        for socket in capture.listeners {
            let entrance = Entrance::Captured(actor.clone(), socket.local_addr()?);
            entrances.push((into_async(socket)?, entrance));
        }
        let accepting =
            entrances.into_iter().map(|(socket, it)| self.clone().accept_all(socket, it));
        tokio::select! {
            _ = futures::future::join_all(accepting) => Ok(()),
            failed = answer_queries(capture.resolver, SANDBOX_ADDRESS) => failed,
        }
    }
}

/// Tells a run of each of its holds once, until it leaves.
async fn pass_on_holds(
    run: &mut Attachment,
    actor: &str,
    mut holds: broadcast::Receiver<(String, HoldNotice)>,
) {
    let mut told = HashSet::new();
    loop {
        let (of, notice) = tokio::select! {
            () = run.disconnected() => return,
            next = holds.recv() => match next {
                Ok(next) => next,
                Err(_) => continue,
            },
        };
        if of == actor && told.insert(notice.hold.clone()) && run.tell(&notice).await.is_err() {
            return;
        }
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
