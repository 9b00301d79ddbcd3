//! Decides recorded calls again, under the rules of their time or under others.

mod playback;
mod simulated;
mod trial;
mod variations;

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use crate::audit::{Filter, Reader, Search, Stored};
use crate::base::text;
use crate::model::Event;
use crate::model::{Call, Content, Decided, History, Per, Principal, RecordId, Verdict};
use crate::policy::{Decision, ENGINE, NeedsBody, Rules};
use crate::present::sections;
use crate::store::log::Order;
use trial::{Trial, Tried};

pub use playback::{Playback, recorded_run};
pub use variations::Variations;

pub struct Replay {
    search: Search,
    /// The calls to report on. The search may take in more, for their labels and spending.
    filter: Filter,
    /// Rules to decide by in place of the recorded ones.
    trial: Option<Trial>,
    pub tally: Tally,
}

/// A decision, with all that policy read for it.
struct Recorded<'a> {
    stored: &'a Stored,
    decided: &'a Decided,
    actor: &'a Principal,
    call: &'a Call,
    history: History,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Tally {
    pub same: u64,
    pub changed: u64,
    /// Calls that an older engine decided, and that this one decides otherwise by the same rules.
    pub upgraded: u64,
    pub erased: u64,
    /// Calls whose body the rules read, and which streamed past before anything read it.
    pub unread: u64,
}

/// A call that did not get its recorded verdict again.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub id: RecordId,
    pub time: Timestamp,
    pub actor: String,
    pub call: String,
    pub was: Verdict,
    /// `None` where the call cannot be decided again.
    pub now: Option<Verdict>,
    pub rules: Vec<String>,
    pub reason: String,
    /// Who would have to approve a call that is held, unless the same people had to then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_approvers: Option<String>,
    /// The rules are the recorded ones, and an older engine decided the call.
    pub due_to_upgrade: bool,
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.same + self.changed + self.upgraded + self.erased + self.unread
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { same, changed, upgraded, erased, unread } = self;
        write!(f, "Replayed {} decisions: {same} the same, {changed} changed", self.total())?;
        if *upgraded > 0 {
            write!(f, ", {upgraded} different due to an upgrade")?;
        }
        if *erased > 0 {
            write!(f, ", {erased} unknown because their content was erased")?;
        }
        if *unread > 0 {
            write!(f, ", {unread} unknown because their body was not kept whole")?;
        }
        f.write_str(".")
    }
}

/// The body is fetched only if the rules read it.
async fn decide(
    reader: &mut Reader,
    rules: &Rules,
    history: &History,
    Recorded { stored, actor, call, .. }: &Recorded<'_>,
) -> miette::Result<Result<Decision, NeedsBody>> {
    let decision = rules.decide_after(history, actor, call, stored.record.time);
    if decision.is_err()
        && let Some(whole) = reader.with_body(stored, call).await?
    {
        return Ok(rules.decide_after(history, actor, &whole, stored.record.time));
    }
    Ok(decision)
}

impl Replay {
    pub fn new(filter: Filter, candidate: Option<Arc<Rules>>) -> Self {
        let filter = Filter { kind: Some("decision".into()), ..filter };
        let earlier =
            Filter { agent: filter.agent.clone(), until: filter.until, ..Filter::default() };
        let kinds = [r#""kind":"decision""#, r#""kind":"run_start""#];
        let search = match candidate.as_ref().and_then(|rules| rules.remembers()) {
            None => Search::new(filter.clone(), sections::mentions),
            Some(per) => {
                let actor = filter.actor.clone().filter(|_| matches!(per, Per::Actor));
                Search::beyond(Filter { actor, ..earlier }, None, Order::OldestFirst, &kinds)
            }
        };
        Self { search, filter, trial: candidate.map(Trial::new), tally: Tally::default() }
    }

    pub fn is_done(&self) -> bool {
        self.search.is_done()
    }

    /// Decides one more call, if there is one.
    pub async fn step(&mut self, reader: &mut Reader) -> miette::Result<Option<Finding>> {
        let Some(stored) = self.search.step(reader).await? else { return Ok(None) };
        let Stored { record, .. } = &stored;
        if let (Event::RunStart, Some(subject), Some(trial)) =
            (&record.event, &record.subject, &mut self.trial)
        {
            trial.start_run(&subject.actor);
        }
        let Some(decided) = record.event.decided() else { return Ok(None) };
        let content = reader.content(&stored).await?;
        let mentions =
            |text: &String| content.as_ref().is_some_and(|found| sections::mentions(found, text));
        let matches_filter = self.filter.covers(record)
            && self.filter.describes(&record.event)
            && self.filter.text.as_ref().is_none_or(mentions);
        let Some(Content::Call { actor, call, history, .. }) = content else {
            self.tally.erased += u64::from(matches_filter);
            return Ok(None);
        };
        let recorded = Recorded { stored: &stored, decided, actor: &actor, call: &call, history };
        let tried = match &mut self.trial {
            Some(trial) => trial.decide(reader, &recorded, matches_filter).await?,
            None => {
                let rules = reader.rules(&decided.snapshot).await?;
                let decision = decide(reader, &rules, &recorded.history, &recorded).await?;
                Some(Tried { decision, other_approvers: None, was_counted: false })
            }
        };
        let Some(Tried { decision, other_approvers, was_counted }) =
            tried.filter(|_| matches_filter)
        else {
            return Ok(None);
        };
        self.tally.same = self.tally.same.saturating_sub(was_counted.into());
        let (now, rules, reason) = match decision {
            Ok(decision) if decision.verdict == decided.verdict && other_approvers.is_none() => {
                self.tally.same += 1;
                return Ok(None);
            }
            Ok(decision) => (Some(decision.verdict), decision.rules, decision.reason),
            Err(NeedsBody) => {
                (None, Vec::new(), "These rules need the body, which was not kept whole.".into())
            }
        };
        let due_to_upgrade = self.trial.is_none() && decided.engine < ENGINE;
        match now {
            _ if due_to_upgrade => self.tally.upgraded += 1,
            Some(_) => self.tally.changed += 1,
            None => self.tally.unread += 1,
        }
        Ok(Some(Finding {
            id: record.id.clone(),
            time: record.time,
            actor: actor.id.clone(),
            call: text::shorten(&call.headline(), 300).into_owned(),
            was: decided.verdict,
            now,
            rules,
            reason,
            other_approvers,
            due_to_upgrade,
        }))
    }
}
