//! What the pipeline looks up for rules about where data goes: labels, and first appearances.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Gateway;
use super::decide::DecidedCall;
use crate::identity::Actor;

use crate::model::flow::FirstSeen;
use crate::model::{Call, Code, History, Refusal, Verdict, now};
use crate::policy::Rules;
use crate::provenance;
use crate::store::{self, history};

/// An erasure or a restore can remove a label, which is then stored again after this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_ACTORS: u64 = 50_000;

/// By the ids that hold an actor's labels.
pub(super) struct Memories(moka::sync::Cache<String, Arc<Memory>>);

#[derive(Default)]
struct Memory {
    /// Those that the store is known to have. A call that only earns one again need not read it.
    labels: Mutex<BTreeSet<String>>,
    /// An actor has one search at a time, so that it cannot take the store's every connection.
    tracing: tokio::sync::Mutex<()>,
}

/// Decides an open tunnel or WebSocket again when its actor gains a label.
pub(super) struct LabelWatch {
    rules: Arc<Rules>,
    /// The rules whose hold an approver has lifted.
    approved: Vec<String>,
    history: Mutex<History>,
}

impl Default for Memories {
    fn default() -> Self {
        Self(
            moka::sync::Cache::builder()
                .max_capacity(MAX_ACTORS)
                .time_to_live(REMEMBERED_FOR)
                .build(),
        )
    }
}

impl Memories {
    pub fn drop_stored(&self, actor: &Actor, labels: &mut BTreeSet<String>) {
        if !labels.is_empty()
            && let Some(memory) = self.0.get(&*key(actor))
        {
            let stored = memory.labels.lock();
            labels.retain(|label| !stored.contains(label));
        }
    }

    pub fn note_stored(&self, actor: &Actor, labels: &BTreeSet<String>) {
        if !labels.is_empty() {
            self.of(actor).labels.lock().extend(labels.iter().cloned());
        }
    }

    fn of(&self, actor: &Actor) -> Arc<Memory> {
        self.0.get_with_by_ref(&*key(actor), Arc::default)
    }
}

/// An id has no line break.
fn key(actor: &Actor) -> Cow<'_, str> {
    actor
        .parent
        .as_ref()
        .map_or(Cow::from(&actor.id), |parent| format!("{}\n{parent}", actor.id).into())
}

impl Gateway {
    /// What cannot be found in time counts as the agent's own.
    pub(super) async fn first_seen(
        &self,
        decided: &DecidedCall,
    ) -> store::Result<BTreeMap<String, FirstSeen>> {
        let DecidedCall { actor, rules, decision, .. } = decided;

        // The reply that has the link may not be in the store yet.
        self.in_time(self.parts.log.commit_queued()).await?;
        let memory = self.memories.of(actor);
        let trace = async {
            let _turn = memory.tracing.lock().await;
            let wanted = &decision.history_update.untraced;
            provenance::first_seen(self.state(), rules, actor, None, wanted).await
        };
        let found = tokio::time::timeout(provenance::MAX_TIME_TO_DECIDE, trace).await;
        found.unwrap_or(Ok(BTreeMap::new()))
    }
}

impl LabelWatch {
    /// `None` unless it is a stream whose verdict depends on labels.
    pub fn of(decided: &DecidedCall) -> Option<Self> {
        let DecidedCall { call, rules, decision, .. } = decided;
        if !call.is_opaque() || !decision.history_update.consulted {
            return None;
        }
        let mut history = decided.history().clone();
        // Opening it was judged with these in view.
        history.labels.extend(decision.history_update.labels.iter().cloned());
        history.first_seen.get_or_insert_default();
        let approved = decision.needs.iter().map(|need| need.rule.clone()).collect();
        Some(Self { rules: rules.clone(), approved, history: history.into() })
    }

    /// The store is asked each time, since a label is committed before its data can be read.
    pub async fn check(
        &self,
        gateway: &Gateway,
        actor: &Actor,
        call: &Call,
    ) -> Result<(), Refusal> {
        let mut after = self.history.lock().clone();
        if self.rules.labels_tested().all(|label| after.labels.contains(label)) {
            return Ok(());
        }
        let known = after.labels.len();
        for holder in actor.label_holders() {
            let read =
                async { history::labels(&mut *gateway.store().connection().await?, holder).await };
            after.labels.extend(gateway.in_time(read).await?);
        }
        if after.labels.len() == known {
            return Ok(());
        }
        let decision = self.rules.decide_after(&after, actor, call, now()).ok();
        let is_approved = |rule: &String| self.approved.contains(rule);
        let stopping = match &decision {
            Some(it)
                if it.verdict == Verdict::Allow
                    || it.verdict == Verdict::Hold && it.rules.iter().all(is_approved) =>
            {
                *self.history.lock() = after;
                return Ok(());
            }
            other => other.iter().flat_map(|it| &it.rules).find(|rule| !is_approved(rule)),
        };
        let reason = "Its actor has gained a label under which it would not have been opened.";
        Err(Refusal::new(Code::Denied, reason).by_rule(stopping.map(String::as_str)))
    }
}
