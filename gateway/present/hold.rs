//! A hold as the terminal, the JSON API and webhooks give it.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lookalikes;
use crate::approval;
use crate::keys::State;
use crate::model::{Call, Hold, HoldState, RecordId, Subject};
use crate::store::{self, holds};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct View {
    pub id: String,
    pub state: HoldState,
    /// It holds the agent's text. `None` once erased.
    pub summary: Option<String>,
    #[serde(flatten)]
    pub subject: Subject,
    pub digest: String,
    pub needs: Vec<Tally>,
    pub reason: Option<String>,
    pub rejected_by: Option<String>,
    pub created: Timestamp,
    pub changed: Timestamp,
    pub expires: Timestamp,
    /// The record whose content is the call.
    pub record: RecordId,
}

/// How far one approval rule is from being met.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tally {
    pub rule: String,
    pub group: String,
    pub reason: Option<String>,
    pub quorum: u32,
    pub approvers: Vec<String>,
}

/// A [`View`] with the whole call.
#[derive(Debug, Serialize, Deserialize)]
pub struct Detail {
    #[serde(flatten)]
    pub view: View,
    /// When an identical call last ran for the same actor.
    pub ran_before: Option<Timestamp>,
    pub call: Option<Arc<Call>>,
}

impl Detail {
    pub async fn load(state: &State, hold: &Hold) -> store::Result<Self> {
        let ran_before = holds::last_run(&mut *state.store.connection().await?, hold).await?;
        let view = View::load(state, hold).await?;
        Ok(Self { view, ran_before, call: approval::stored_call(state, hold).await? })
    }
}

impl View {
    pub async fn load(state: &State, hold: &Hold) -> store::Result<Self> {
        let mut hold = approval::with_reason(state, hold.clone()).await?;
        if hold.state == HoldState::Pending && !hold.votes.is_empty() {
            approval::drop_lapsed_votes(&mut *state.store.connection().await?, &mut hold).await?;
        }
        Ok(Self::new(&hold, approval::stored_summary(state, &hold).await?))
    }

    pub fn new(hold: &Hold, summary: Option<String>) -> Self {
        let needs = hold.needs.iter().map(|need| Tally {
            rule: need.rule.clone(),
            group: need.group.clone(),
            reason: need.reason.clone(),
            quorum: need.quorum,
            approvers: hold.approvers(need).map(Into::into).collect(),
        });
        Self {
            id: hold.id.clone(),
            state: hold.state,
            summary,
            subject: hold.subject.clone(),
            digest: hold.digest.clone(),
            needs: needs.collect(),
            reason: hold.reason.clone(),
            rejected_by: hold.rejected_by.clone(),
            created: hold.created,
            changed: hold.changed,
            expires: hold.expires,
            record: hold.call.clone(),
        }
    }

    /// Such as "1 of 2", over all its rules.
    pub fn votes(&self) -> String {
        let cast: usize = self.needs.iter().map(Tally::counted).sum();
        let needed: u32 = self.needs.iter().map(|need| need.quorum).sum();
        format!("{cast} of {needed}")
    }

    /// The summary for a place without markup. Hidden characters are left to [`crate::base::text`].
    pub fn headline(&self) -> String {
        self.summary.as_deref().map_or_else(|| "An erased call".into(), lookalikes::annotated)
    }

    pub fn groups(&self) -> String {
        let groups: BTreeSet<_> = self.needs.iter().map(|need| need.group.as_str()).collect();
        Vec::from_iter(groups).join(", ")
    }
}

impl Tally {
    /// Whether each of the first few votes that it needs is cast.
    pub fn seats(&self) -> Vec<bool> {
        (0..self.quorum.min(5) as usize).map(|seat| seat < self.approvers.len()).collect()
    }

    pub fn counted(&self) -> usize {
        self.approvers.len().min(self.quorum as usize)
    }
}

/// A length of time rounded to one unit. `span` in console.js does the same.
pub fn span(seconds: i64) -> String {
    match seconds {
        ..60 => format!("{seconds} s"),
        60..5400 => format!("{} min", (seconds + 30) / 60),
        5400..172_800 => format!("{} h", (seconds + 1800) / 3600),
        _ => format!("{} days", (seconds + 43_200) / 86_400),
    }
}
