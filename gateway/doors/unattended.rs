//! Does the work on holds that no agent waits for. Any replica may take it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::http::HttpDoor;
use super::mcp::McpDoor;
use crate::identity::Actor;
use crate::model::evidence::{Evidence, Push};
use crate::model::{Call, Code, Hold, HttpCall, Refusal};
use crate::pipeline::Gateway;
use crate::store::holds::work::Work;
use crate::{approval, provenance, push, store};

const POLL: Duration = Duration::from_millis(200);
const MAX_EVIDENCE_TIME: Duration = Duration::from_secs(90);

pub struct Worker {
    gateway: Arc<Gateway>,
    http: HttpDoor,
    mcp: Arc<McpDoor>,
    /// An actor has one job of each kind at a time, so that it cannot take every place.
    busy: Mutex<HashSet<(Work, String)>>,
    has_finished: Notify,
}

impl Worker {
    pub fn start(gateway: Arc<Gateway>, http: HttpDoor, mcp: Arc<McpDoor>) {
        let shutdown = gateway.shutdown().clone();
        let worker =
            Self { gateway, http, mcp, busy: Mutex::default(), has_finished: Notify::new() };
        shutdown.spawn_until_finished(Arc::new(worker).keep_working());
    }

    async fn keep_working(self: Arc<Self>) {
        while !self.gateway.shutdown().draining().is_cancelled() {
            for work in [Work::Send, Work::GatherEvidence] {
                if let Err(error) = self.start_due(work).await {
                    tracing::debug!("cannot look for work on holds: {error}");
                }
            }
            let _ = tokio::time::timeout(POLL, self.has_finished.notified()).await;
        }
    }

    async fn start_due(self: &Arc<Self>, work: Work) -> store::Result<()> {
        // Evidence takes a processor and one of the store's connections.
        let (places, time) = match work {
            Work::Send => (32, Duration::ZERO),
            Work::GatherEvidence => (2, MAX_EVIDENCE_TIME),
        };
        for hold in self.gateway.due(work).await? {
            let job = (work, hold.subject.actor.clone());
            let has_place = {
                let busy = self.busy.lock();
                !busy.contains(&job)
                    && busy.iter().filter(|(kind, _)| *kind == work).count() < places
            };
            if !has_place || !self.gateway.take(work, &hold, time).await? {
                continue;
            }
            self.busy.lock().insert(job.clone());
            let worker = self.clone();
            self.gateway.shutdown().spawn_call(async move {
                match work {
                    Work::Send => worker.send(&hold).await,
                    Work::GatherEvidence => worker.add_evidence(&hold).await,
                }
                worker.busy.lock().remove(&job);
                worker.has_finished.notify_one();
            });
        }
        Ok(())
    }

    async fn send(&self, hold: &Hold) {
        let Some(permit) = self.gateway.admit_ordered(hold).await else { return };
        match permit.call() {
            Call::Mcp(_) => self.mcp.send_unattended(permit).await,
            _ => drop(self.http.send_unattended(permit, self.gateway.limits().body.0).await),
        }
    }

    async fn add_evidence(&self, hold: &Hold) {
        let evidence = match tokio::time::timeout(MAX_EVIDENCE_TIME, self.gather(hold)).await {
            Ok(Ok(evidence)) => Some(evidence),
            // It is tried again once its lease is up.
            Ok(Err(refusal)) if refusal.code == Code::Unavailable && hold.is_unsettled() => return,
            _ => None,
        };
        if let Err(error) = self.gateway.add_evidence(hold, evidence).await {
            tracing::debug!(hold = hold.id, "cannot record the evidence: {error}");
        }
    }

    async fn gather(&self, hold: &Hold) -> Result<Evidence, Refusal> {
        let state = self.gateway.state();
        let (actor, call) = self.gateway.recorded_call(hold).await?;
        let held = approval::held_call(state, &hold.summary).await?.unwrap_or_default();
        let mut evidence = Evidence::default();
        if !held.new_destinations.is_empty() {
            let (rules, wanted) = (self.gateway.rules(), &held.new_destinations);
            evidence.sources = provenance::trace(state, &rules, &actor, &hold.call, wanted).await?;
        }
        if let Some(call) = call.as_http() {
            evidence.push = self.inspect_push(&actor, call).await;
        }
        Ok(evidence)
    }

    async fn inspect_push(&self, actor: &Arc<Actor>, call: &HttpCall) -> Option<Push> {
        let read = |call| {
            let read = self.http.read_as(actor, call, self.gateway.limits().body.0);
            let explained = read.map(|answer| match answer {
                Ok((status, body)) if status.is_success() => Ok(body),
                Ok((status, _)) => Err(format!("It answered {status}.")),
                Err(refusal) => Err(refusal.reason.clone()),
            });
            explained.boxed()
        };
        let mask = |text: &str| self.gateway.secrets().mask_text(text);
        push::inspect(&actor.id, call, self.gateway.reserve_memory(actor), &read, &mask).await
    }
}
