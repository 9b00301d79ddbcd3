//! Decides recorded calls again, under the rules of their time or under others.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::past::Past;
use super::{Content, Disposition, Filter, Reader, RecordId, Search, Stored};
use crate::policy::{NeedsBody, Rules, Verdict};
use crate::text;

pub struct Replay {
    search: Search,
    /// Rules to decide by in place of the recorded ones.
    candidate: Option<Arc<Rules>>,
    past: Past,
    pub tally: Tally,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Tally {
    pub same: u64,
    pub changed: u64,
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
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.same + self.changed + self.erased + self.unread
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { same, changed, erased, unread } = self;
        write!(f, "Replayed {} decisions: {same} the same, {changed} changed", self.total())?;
        if *erased > 0 {
            write!(f, ", {erased} unknown because their content was erased")?;
        }
        if *unread > 0 {
            write!(f, ", {unread} unknown because their body was not kept whole")?;
        }
        f.write_str(".")
    }
}

impl Replay {
    pub fn new(filter: Filter, candidate: Option<Arc<Rules>>) -> Self {
        let search = Search::new(Filter { kind: Some("decision".into()), ..filter });
        Self { search, candidate, past: Past::default(), tally: Tally::default() }
    }

    pub fn is_done(&self) -> bool {
        self.search.is_done()
    }

    /// Decides one more call, if there is one.
    pub async fn step(&mut self, reader: &mut Reader) -> miette::Result<Option<Finding>> {
        let Some(stored) = self.search.step(reader).await? else { return Ok(None) };
        let Stored { record, .. } = &stored;
        let Some(decided) = record.event.decided() else { return Ok(None) };
        let Some(Content::Call { actor, call, history }) = reader.content(&stored).await? else {
            self.tally.erased += 1;
            return Ok(None);
        };
        let (rules, history) = match &self.candidate {
            Some(rules) => {
                (rules.clone(), self.past.widen(history, rules, &actor, &call, record.time))
            }
            None => (reader.rules(&decided.snapshot).await?, history),
        };
        let mut decision = rules.decide_after(&history, &actor, &call, record.time);
        if decision.is_err()
            && let Some(whole) = reader.with_body(&stored, &call).await?
        {
            decision = rules.decide_after(&history, &actor, &whole, record.time);
        }
        if let (Some(_), Ok(decision)) = (&self.candidate, &decision)
            && decided.disposition == Disposition::Forwarded
            && decision.verdict != Verdict::Deny
        {
            self.past.add(reader, &stored, &actor, &decision.imprint).await?;
        }
        let (now, rules, reason) = match decision {
            Ok(decision) if decision.verdict == decided.verdict => {
                self.tally.same += 1;
                return Ok(None);
            }
            Ok(decision) => {
                self.tally.changed += 1;
                (Some(decision.verdict), decision.rules, decision.reason)
            }
            Err(NeedsBody) => {
                self.tally.unread += 1;
                (None, Vec::new(), "These rules need the body, which was not kept whole.".into())
            }
        };
        Ok(Some(Finding {
            id: record.id.clone(),
            time: record.time,
            actor: actor.id.clone(),
            call: text::shorten(&call.headline(), 300).into_owned(),
            was: decided.verdict,
            now,
            rules,
            reason,
        }))
    }
}
