//! A hold as the terminal, the JSON API and webhooks give it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lookalikes;
use crate::keys::State;
use crate::model::call::git;
use crate::model::{
    Content, Ending, GrantTerms, Hold, HoldState, RecordId, Subject, Verdict, Voiding,
};
use crate::{approval, audit, store};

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
    pub notes: Vec<Note>,
    /// Whether the `tollhouse run` that made the call has ended.
    pub run_ended: bool,
    /// The approver who told the gateway to send the call itself.
    pub run_by: Option<String>,
    /// How its call last ended.
    pub outcome: Option<Ended>,
}

/// What an approver wrote for the agent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Note {
    pub approver: String,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ended {
    pub ending: Ending,
    pub status: Option<u16>,
    /// Why it did not complete, or what a git server refused.
    pub detail: Option<String>,
}

/// The colour of a word. Each name is a CSS class too.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Tone {
    Plain,
    Good,
    Warn,
    Bad,
}

/// How far the rules of one group are from being met. One vote counts for all of them.
pub struct GroupTally {
    pub group: String,
    pub rules: Vec<String>,
    pub quorum: usize,
    pub missing: usize,
    pub approvers: BTreeSet<String>,
}

/// How far one approval rule is from being met.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tally {
    pub rule: String,
    pub group: String,
    pub reason: Option<String>,
    pub quorum: u32,
    pub approvers: Vec<String>,
    /// What all of them so far would also grant.
    pub offer: Option<GrantTerms>,
}

impl View {
    pub async fn load(state: &State, hold: &Hold) -> store::Result<Self> {
        let mut hold = approval::with_reason(state, hold.clone()).await?;
        if hold.state == HoldState::Pending && !hold.votes.is_empty() {
            approval::drop_lapsed_votes(&mut *state.store.connection().await?, &mut hold.votes)
                .await?;
        }
        let needs = hold.needs.iter().map(|need| {
            let offers =
                hold.votes.iter().filter(|vote| vote.counts_for(need)).map(|vote| vote.grant);
            Tally {
                rule: need.rule.clone(),
                group: need.group.clone(),
                reason: need.reason.clone(),
                quorum: need.quorum,
                approvers: hold.approvers(need).map(Into::into).collect(),
                offer: offers.reduce(|one, other| Some(one?.within(other?))).flatten(),
            }
        });
        let notes = approval::notes(state, &hold).await?.into_iter();
        Ok(Self {
            needs: needs.collect(),
            summary: approval::held_call(state, &hold.summary).await?.map(|held| held.summary),
            notes: notes.map(|(approver, text)| Note { approver, text }).collect(),
            outcome: Ended::load(state, &hold).await?,
            id: hold.id,
            state: hold.state,
            subject: hold.subject,
            digest: hold.digest,
            reason: hold.reason,
            rejected_by: hold.rejected_by,
            created: hold.created,
            changed: hold.changed,
            expires: hold.expires,
            record: hold.call,
            run_ended: hold.has_run_ended,
            run_by: hold.run_by,
        })
    }

    pub fn by_group(&self) -> Vec<GroupTally> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.needs.iter().for_each(|need| groups.entry(&need.group).or_default().push(need));
        let tally = |(group, needs): (&String, Vec<&Tally>)| GroupTally {
            group: group.clone(),
            rules: needs.iter().map(|need| need.rule.clone()).collect(),
            quorum: needs.iter().map(|need| need.quorum as usize).max().unwrap_or_default(),
            missing: needs.iter().map(|need| need.missing()).max().unwrap_or_default(),
            approvers: needs.iter().flat_map(|need| need.approvers.clone()).collect(),
        };
        groups.into_iter().map(tally).collect()
    }

    /// Such as "1 of 2", over all its groups.
    pub fn votes(&self) -> String {
        let groups = self.by_group();
        let cast: usize = groups.iter().map(GroupTally::counted).sum();
        format!("{cast} of {}", groups.iter().map(|group| group.quorum).sum::<usize>())
    }

    /// Such as "2 from finance and 1 from security".
    pub fn still_needed(&self) -> String {
        let unmet = self.by_group().into_iter().filter(|group| group.missing > 0);
        Vec::from_iter(unmet.map(|it| format!("{} from {}", it.missing, it.group))).join(" and ")
    }

    /// The summary for a place without markup. Hidden characters are left to [`crate::base::text`].
    pub fn headline(&self) -> String {
        self.summary.as_deref().map_or_else(|| "An erased call".into(), lookalikes::annotated)
    }

    pub fn groups(&self) -> String {
        Vec::from_iter(self.by_group().into_iter().map(|tally| tally.group)).join(", ")
    }

    pub fn voiding(&self) -> Option<Voiding> {
        Voiding::of(self.state, self.rejected_by.is_some(), self.reason.as_deref())
    }

    pub fn state_in_a_word(&self) -> &'static str {
        self.state.in_a_word(self.voiding())
    }

    pub fn is_being_sent(&self) -> bool {
        self.run_by.is_some() && matches!(self.state, HoldState::Approved | HoldState::Running)
    }

    /// Its state in a word or two, and what that means for the call.
    pub fn standing(&self) -> (Tone, &'static str, String) {
        let (tone, label, meaning) = match self.state {
            HoldState::Pending => (Tone::Warn, "Waiting", "Nothing has been sent."),
            HoldState::Approved if self.is_being_sent() => (
                Tone::Good,
                "About to be sent",
                "It was approved. Any gateway that runs will send it.",
            ),
            HoldState::Approved if self.run_ended => (
                Tone::Warn,
                "Approved, not sent",
                "Its run has ended, so it is sent only if you run it.",
            ),
            HoldState::Approved => {
                (Tone::Good, "Approved", "It runs once, when the agent next asks.")
            }
            HoldState::Running => (Tone::Good, "Running", "It was approved and is being sent."),
            // An earlier release ended a hold in this way if its call never left.
            HoldState::Done if self.reason.is_some() => {
                (Tone::Warn, "Not sent", "It was approved.")
            }
            HoldState::Done => {
                return self
                    .outcome
                    .as_ref()
                    .map_or((Tone::Good, "Done", RAN.into()), Ended::standing);
            }
            HoldState::Expired if self.rejected_by.is_none() => {
                let label = match self.voiding() {
                    Some(Voiding::Withdrawal) => "Withdrawn",
                    Some(_) => "Voided",
                    None => "Expired",
                };
                (Tone::Plain, label, "Nothing was sent.")
            }
            HoldState::Rejected | HoldState::Expired => {
                (Tone::Bad, "Rejected", "Nothing was sent.")
            }
            HoldState::Unknown => (
                Tone::Bad,
                "Outcome unknown",
                "It may have been sent, and no answer came. Check the upstream.",
            ),
        };
        (tone, label, meaning.into())
    }
}

const RAN: &str = "It was approved and ran once.";

impl Ended {
    async fn load(state: &State, hold: &Hold) -> store::Result<Option<Self>> {
        let Some(record) = &hold.outcome else { return Ok(None) };
        let Some(Content::Outcome(outcome)) = audit::content(state, record).await? else {
            return Ok(None);
        };
        let refused = outcome.reply.iter().flat_map(git::refused_in).take(20);
        let refused = Some(Vec::from_iter(refused).join("; ")).filter(|all| !all.is_empty());
        Ok(Some(Self {
            ending: outcome.ending,
            status: outcome.reply.as_ref().map(|reply| reply.status),
            detail: outcome.detail.clone().or(refused.map(|all| {
                format!("The git server refused: {all}. The ref may have moved since the push.")
            })),
        }))
    }

    fn standing(&self) -> (Tone, &'static str, String) {
        let status = self
            .status
            .map(|status| format!(" The upstream answered {status}."))
            .unwrap_or_default();
        match self.ending {
            Ending::Aborted => (Tone::Warn, "Sent, answer cut short", format!("{RAN}{status}")),
            Ending::Failed => {
                (Tone::Bad, "Sent, and failed", format!("{RAN} The server answered with an error."))
            }
            _ if self.status >= Some(400) || self.detail.is_some() => {
                (Tone::Bad, "Sent, and failed", format!("{RAN}{status}"))
            }
            _ if self.status >= Some(300) => (
                Tone::Warn,
                "Sent, and redirected",
                format!("{RAN}{status} No redirect is followed."),
            ),
            _ => (Tone::Good, "Done", format!("{RAN}{status}")),
        }
    }
}

impl Tally {
    fn missing(&self) -> usize {
        (self.quorum as usize).saturating_sub(self.approvers.len())
    }
}

impl GroupTally {
    pub fn counted(&self) -> usize {
        self.quorum - self.missing
    }

    /// Whether each of the first few votes that it needs is cast.
    pub fn seats(&self) -> Vec<bool> {
        (0..self.quorum.min(5)).map(|seat| seat < self.counted()).collect()
    }
}

impl From<Verdict> for Tone {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Allow => Self::Good,
            Verdict::Hold => Self::Warn,
            Verdict::Deny => Self::Bad,
        }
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
