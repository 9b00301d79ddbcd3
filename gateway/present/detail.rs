//! A hold with all that an approver decides on.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::grant::{self, GrantView};
use super::hold::View;
use crate::approval::grants::{self, NoGrant};
use crate::approval::{self, Voter, unattended};
use crate::audit::{self, Log, Reader};
use crate::base::text::sentence;
use crate::keys::State;
use crate::model::evidence::Evidence;
use crate::model::{Call, Content, Hold, HoldState};
use crate::store::{self, holds};

/// A hold's evidence usually comes within this time of its opening.
const EVIDENCE_WAIT: Duration = Duration::from_secs(3);
const EVIDENCE_POLL: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize, Deserialize)]
pub struct Detail {
    #[serde(flatten)]
    pub view: View,
    /// When an identical call last ran for the same actor.
    pub ran_before: Option<Timestamp>,
    pub call: Option<Arc<Call>>,
    #[serde(flatten)]
    pub context: Context,
    pub evidence: Option<Arc<Evidence>>,
    pub awaits_evidence: bool,
    /// How many destinations the call has that the operator has not listed.
    pub new_destinations: usize,
    /// Whether its run has ended, or the credential that it came with has expired.
    pub is_agent_gone: bool,
    /// Why the gateway could not send it by itself.
    pub cannot_run: Option<String>,
    /// The grant that this voter could offer.
    pub offer: Option<Offer>,
    /// Why they cannot, though a rule allows grants.
    pub cannot_grant: Option<String>,
    /// The grant that was given on it.
    pub grant: Option<GrantView>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    /// It holds the agent's text.
    pub covers: String,
    pub caveat: String,
    pub longest_seconds: u64,
}

impl Detail {
    pub async fn load(state: &State, hold: &Hold, voter: &Voter) -> store::Result<Self> {
        let held = approval::held_call(state, &hold.summary).await?;
        let (ran_before, offer, grant) = {
            let db = &mut *state.store.connection().await?;
            let needs = voter.may_approve(hold).unwrap_or_default();
            let offer = grants::offer(db, hold, held.as_ref(), &needs).await?;
            (holds::last_run(db, hold).await?, offer, store::grants::given_on(db, &hold.id).await?)
        };
        let (content, time) = {
            let mut reader = Reader::open(state).await?;
            match reader.record(&hold.call).await? {
                Some(stored) => (reader.content(&stored).await?, stored.record.time),
                None => (None, hold.created),
            }
        };
        let (call, context, has_expired) = match content {
            Some(Content::Call { actor, call, .. }) => (
                Some(call),
                Context::load(state, hold, &actor, time).await?,
                actor.expires < Timestamp::now(),
            ),
            _ => Default::default(),
        };
        let evidence = if let Some(record) = &hold.evidence {
            audit::content(state, record).await?
        } else {
            None
        };
        let cannot_grant = offer.as_ref().err().filter(|why| !matches!(why, NoGrant::NotAllowed));
        Ok(Self {
            view: View::load(state, hold).await?,
            ran_before,
            context,
            evidence: if let Some(Content::Evidence(evidence)) = evidence {
                Some(evidence)
            } else {
                None
            },
            awaits_evidence: hold.awaits_evidence,
            new_destinations: held.map_or(0, |held| held.new_destination_count),
            is_agent_gone: hold.has_run_ended || has_expired,
            cannot_run: unattended::check(hold, call.as_deref()).err().map(|why| sentence(&why)),
            cannot_grant: cannot_grant.map(sentence),
            offer: offer.ok().map(|offer| Offer {
                covers: grant::covers(&offer.scope),
                caveat: grant::caveat(&offer.rules),
                longest_seconds: offer.longest.as_secs(),
            }),
            grant: GrantView::load_all(state, Vec::from_iter(grant)).await?.pop(),
            call,
        })
    }

    pub fn is_open(&self) -> bool {
        matches!(self.view.state, HoldState::Pending | HoldState::Approved)
            && !self.view.is_being_sent()
    }

    /// What to say in place of evidence that is not there.
    pub fn lack_of_evidence(&self) -> Option<&'static str> {
        let is_push = self
            .call
            .as_deref()
            .and_then(Call::as_http)
            .is_some_and(crate::model::call::git::is_push_path);
        match (self.evidence.is_none(), is_push, self.awaits_evidence) {
            (false, ..) => None,
            (_, true, true) => {
                Some("The gateway is still reading the push, so its contents are unknown.")
            }
            (_, true, false) => Some("The push could not be read, so its contents are unknown."),
            _ if self.new_destinations == 0 => None,
            (_, _, true) => Some("The gateway is still tracing where its destinations came from."),
            (_, _, false) => Some("It is unknown where its destinations came from."),
        }
    }
}

/// Waits a moment for the evidence of a hold that has only just opened.
pub async fn with_evidence(state: &State, mut hold: Hold) -> store::Result<Hold> {
    let age = Timestamp::now().duration_since(hold.created).unsigned_abs();
    let deadline = tokio::time::Instant::now() + EVIDENCE_WAIT.saturating_sub(age);
    while hold.awaits_evidence && tokio::time::Instant::now() < deadline {
        tokio::time::sleep(EVIDENCE_POLL).await;
        hold = holds::get(&mut *state.store.connection().await?, &hold.id).await?.unwrap_or(hold);
    }
    Ok(hold)
}

/// The reply to a hold's call as text, if it has run. The reading is recorded first.
pub async fn reply(log: &Log, hold: &Hold, by: &str) -> store::Result<Option<String>> {
    let Some(record) = &hold.outcome else { return Ok(None) };
    let Some(content) = audit::content(log.state(), record).await? else { return Ok(None) };
    log.append(hold.action("read_reply", by)).await?;
    let sections = super::sections::passages(&content).into_iter();
    Ok(Some(Vec::from_iter(sections.map(|section| section.text)).join("\n\n")))
}
