//! Searching for calls. Each condition may be met by any of a call's records.
//!
//! The log is read record by record, so each call is found at just one of them: the first that has
//! what is rarest in the query. That keeps a call from appearing twice, on one page or on two.

use std::ops::Range;

use super::group::{Group, is_routine};
use crate::audit::{Filter, Reader, Search, Stored};
use crate::model::{Disposition, Ending, Event, HoldState, Record, Verdict};
use crate::present::sections::mentions;
use crate::store::Result;
use crate::store::activity::holds;
use crate::store::log::{Order, SortKey};

/// The calls behind each of the console's figures.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Wanted {
    Call,
    Allow,
    Unheld,
    Hold,
    Decided,
    Approved,
    Rejected,
    Released,
    Deny,
    Blocked,
    Prompt,
}

#[derive(Debug, Clone, Default)]
pub struct Query {
    /// With no verdict and no kind.
    pub filter: Filter,
    pub wanted: Option<Wanted>,
    /// How many seconds it waited for people's decision.
    pub waited: Option<Range<i64>>,
    pub with_routine: bool,
}

/// The record at which a call is found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Anchor {
    Vote,
    /// The hold's change to approved or rejected.
    Ruling,
    Release,
    Text,
    /// A denial, or the outcome of a call that the guard stopped.
    Refusal,
    First,
}

impl Wanted {
    pub fn label(self) -> &'static str {
        match self {
            Self::Call => "any call",
            Self::Allow => "allow: went ahead",
            Self::Unheld => "allowed with no hold",
            Self::Hold => "hold: waited for a person",
            Self::Decided => "approved or rejected",
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Released => "approved and released",
            Self::Deny => "deny: refused",
            Self::Blocked => "blocked egress",
            Self::Prompt => "a prompt to a model",
        }
    }

    fn is_met_by(self, group: &Group) -> bool {
        let first = &group.first.record;
        let counted_as = first.event.decided().and_then(|decided| decided.counted_as());
        let is_allowed = counted_as == Some(Verdict::Allow);
        let is_approved = group.hold.as_ref().and_then(|hold| Some(hold.decided?.1));
        match self {
            Self::Call => is_allowed || group.hold.is_some() || first.denials() > 0,
            Self::Allow => group.was_forwarded() && !group.was_stopped(),
            Self::Unheld => is_allowed && !group.was_stopped(),
            Self::Hold => group.hold.is_some(),
            Self::Decided => is_approved.is_some(),
            Self::Approved => is_approved == Some(true),
            Self::Rejected => is_approved == Some(false),
            Self::Released => group.records().any(is_release),
            Self::Deny => first.denials() > 0 || is_allowed && group.was_stopped(),
            Self::Blocked => group.records().any(Record::is_blocked_egress),
            Self::Prompt => first.event.decided().is_some_and(|decided| decided.prompt),
        }
    }
}

fn is_release(record: &Record) -> bool {
    matches!(record.event, Event::Outcome { resume_micros: Some(_), .. })
}

impl Query {
    /// A hold's id in place of the text means that hold.
    pub async fn resolve_hold(&mut self, reader: &mut Reader) -> Result<()> {
        let Filter { text, hold, actor, .. } = &mut self.filter;
        let Some(id) = hold.as_ref().or(text.as_ref()).map(|id| id.to_lowercase()) else {
            return Ok(());
        };
        let Some(found) = holds::get(reader.db().await?.get(), &id).await? else { return Ok(()) };
        if hold.replace(id).is_none() {
            *text = None;
        }
        actor.get_or_insert(found.actor);
        Ok(())
    }

    /// Gives the records that [`Self::call_at`] is to look at.
    pub fn search(&self, from: Option<SortKey>, order: Order) -> Search {
        let Filter { actor, agent, person, since, until, .. } = self.filter.clone();
        let members: &[&str] = match (self.anchor(), self.wanted) {
            (Anchor::Vote, _) => &[r#""kind":"vote""#],
            (Anchor::Ruling, _) => &[r#""state":"approved""#, r#""state":"rejected""#],
            (Anchor::Release, _) => &[r#""resume_micros":"#],
            (Anchor::Text, _) => &[r#""commitment":"#],
            (Anchor::Refusal, _) => &[r#""refused""#, r#""ending":"blocked""#],
            (Anchor::First, Some(Wanted::Hold)) => &[r#""disposition":"pending""#],
            (Anchor::First, Some(Wanted::Prompt)) => &[r#""prompt":true"#],
            (Anchor::First, _) if self.filter.hold.is_some() => &[r#""hold":"#],
            (Anchor::First, _) if self.has_destination() => &[r#""resource":"#],
            (Anchor::First, _) => &[],
        };
        Search::beyond(
            Filter { actor, agent, person, since, until, ..Filter::default() },
            from,
            order,
            members,
        )
    }

    /// The record's call, if that matches and is to be found at this record.
    pub async fn call_at(&self, reader: &mut Reader, stored: &Stored) -> Result<Option<Group>> {
        if !self.could_match(&stored.record) || !self.is_anchor(reader, stored).await? {
            return Ok(None);
        }
        let group = Group::around(reader, stored.clone(), false).await?;
        if !self.is_met_by(&group) || group.records().all(|it| it.id != stored.record.id) {
            return Ok(None);
        }
        for earlier in group.stored().take_while(|it| it.record.id != stored.record.id) {
            if self.is_anchor(reader, earlier).await? {
                return Ok(None);
            }
        }
        let mut has_text = self.filter.text.is_none() || self.anchor() == Anchor::Text;
        for stored in group.stored() {
            has_text = has_text || self.has_text(reader, stored).await?;
        }
        Ok(has_text.then_some(group))
    }

    fn anchor(&self) -> Anchor {
        match self.wanted {
            _ if self.filter.approver.is_some() => Anchor::Vote,
            Some(Wanted::Decided | Wanted::Approved | Wanted::Rejected) => Anchor::Ruling,
            Some(Wanted::Released) => Anchor::Release,
            Some(Wanted::Deny | Wanted::Blocked) => Anchor::Refusal,
            Some(Wanted::Hold) => Anchor::First,
            _ if self.filter.text.is_some() && self.filter.hold.is_none() => Anchor::Text,
            _ => Anchor::First,
        }
    }

    async fn is_anchor(&self, reader: &mut Reader, stored: &Stored) -> Result<bool> {
        let record = &stored.record;
        Ok(match (self.anchor(), &record.event) {
            (Anchor::Vote, Event::Vote { approver, approve, .. }) => {
                self.wanted_vote().is_none_or(|wanted| wanted == *approve)
                    && self
                        .filter
                        .approver
                        .as_ref()
                        .is_some_and(|it| it.eq_ignore_ascii_case(approver))
            }
            (Anchor::Ruling, Event::Hold { state, .. }) => {
                matches!(state, HoldState::Approved | HoldState::Rejected)
            }
            (Anchor::Release, _) => is_release(record),
            (Anchor::Text, _) => self.has_text(reader, stored).await?,
            (Anchor::Refusal, Event::Outcome { ending, .. }) => *ending == Ending::Blocked,
            (Anchor::Refusal, _) => record.denials() > 0,
            (Anchor::First, Event::Outcome { .. }) => false,
            (Anchor::First, event) => {
                let is_pending =
                    event.decided().is_some_and(|it| it.disposition == Disposition::Pending);
                is_pending || record.hold().is_none()
            }
            (Anchor::Vote | Anchor::Ruling, _) => false,
        })
    }

    async fn has_text(&self, reader: &mut Reader, stored: &Stored) -> Result<bool> {
        let Some(text) = &self.filter.text else { return Ok(true) };
        let Some(content) = reader.content(stored).await? else { return Ok(false) };
        Ok(crate::base::heavy::off_worker(content.weight(), || mentions(&content, text)))
    }

    /// Beside an approver, `approved` and `rejected` are that person's vote, whatever became of the hold.
    fn wanted_vote(&self) -> Option<bool> {
        match self.wanted.filter(|_| self.filter.approver.is_some())? {
            Wanted::Approved => Some(true),
            Wanted::Rejected => Some(false),
            _ => None,
        }
    }

    fn has_destination(&self) -> bool {
        let Filter { host, tool, rule, .. } = &self.filter;
        host.is_some() || tool.is_some() || rule.is_some()
    }

    fn describes(&self, record: &Record) -> bool {
        let Filter { host, tool, rule, .. } = self.filter.clone();
        Filter { host, tool, rule, ..Filter::default() }.describes(&record.event)
    }

    /// What one record can rule out, before its content or its call's other records are read.
    fn could_match(&self, record: &Record) -> bool {
        let is_outcome = matches!(record.event, Event::Outcome { .. });
        match (record.hold(), &self.filter.hold) {
            (Some(own), wanted) => wanted.as_ref().is_none_or(|wanted| wanted == own),
            (None, wanted) => {
                is_outcome || wanted.is_none() && self.describes(record) && self.shows(record)
            }
        }
    }

    /// Routine traffic is left out, unless it is asked for or could hide a text or a blocked call.
    fn shows(&self, record: &Record) -> bool {
        let is_sought = self.filter.text.is_some() || self.wanted == Some(Wanted::Blocked);
        self.with_routine || is_sought || !is_routine(record)
    }

    fn is_met_by(&self, group: &Group) -> bool {
        let first = &group.first.record;
        let decided = group.hold.as_ref().and_then(|hold| hold.decided);
        let waited = decided.map(|(time, _)| (time - first.time.as_millisecond()).max(0) / 1000);
        self.shows(first)
            && self.filter.hold.as_ref().is_none_or(|hold| first.hold() == Some(hold))
            && group.records().any(|record| self.describes(record))
            && (self.wanted_vote().is_some() || self.wanted.is_none_or(|it| it.is_met_by(group)))
            && self.waited.as_ref().is_none_or(|range| waited.is_some_and(|it| range.contains(&it)))
    }
}
