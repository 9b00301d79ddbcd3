//! The records that make up one call: its decision, its hold with the votes, and its outcome.

use crate::audit::{Reader, Stored};
use crate::model::{Disposition, Event, Record};
use crate::store::Result;
use crate::store::activity::About;
use crate::store::activity::holds::{self, CountedHold};

/// A call's records, or one record that belongs to no call.
pub struct Group {
    /// A call's first decision.
    pub first: Stored,
    /// Oldest first. A held call's retries are only counted.
    pub later: Vec<Stored>,
    pub hold: Option<CountedHold>,
}

impl Group {
    pub fn alone(first: Stored) -> Self {
        Self { first, later: Vec::new(), hold: None }
    }

    /// The group that any record is in. Unless it `is_thorough`, a late outcome may be missed.
    pub async fn around(reader: &mut Reader, stored: Stored, is_thorough: bool) -> Result<Self> {
        let mut group = Self::alone(stored);
        if let Event::Outcome { call, .. } = &group.first.record.event
            && let Some(decision) = reader.record(call).await?
        {
            group.later.push(std::mem::replace(&mut group.first, decision));
        }
        if let Some(id) = group.first.record.hold() {
            let hold = holds::get(reader.db().await?.get(), id).await?;
            if let Some(hold) = hold
                && let Some(call) = reader.record(&hold.call).await?
            {
                return Self::of_hold(reader, call, hold).await;
            }
        }
        if group.later.is_empty() {
            group.later.extend(match is_thorough {
                true => reader.outcome(&group.first).await?,
                false => reader.outcome_nearby(&group.first).await?,
            });
        }
        Ok(group)
    }

    /// `first` is the decision that opened it.
    pub async fn of_hold(reader: &mut Reader, first: Stored, hold: CountedHold) -> Result<Self> {
        let id = first.record.hold().unwrap_or_default();
        let ids = holds::related(reader.db().await?.get(), About::Hold, id).await?;
        let mut later = Vec::new();
        for id in ids {
            let Some(stored) = reader.record(&id).await? else { continue };
            let outcome = reader.outcome(&stored).await?;
            later.extend([stored].into_iter().chain(outcome));
        }
        later.sort_by_key(Stored::sort_key);
        Ok(Self { first, later, hold: Some(hold) })
    }

    pub fn stored(&self) -> impl DoubleEndedIterator<Item = &Stored> {
        [&self.first].into_iter().chain(&self.later)
    }

    pub fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.stored().map(|stored| &stored.record)
    }

    pub fn was_forwarded(&self) -> bool {
        let mut decisions = self.records().filter_map(|record| record.event.decided());
        decisions.any(|decided| decided.disposition == Disposition::Forwarded)
    }

    /// Whether policy let it through and a check beneath policy did not.
    pub fn was_stopped(&self) -> bool {
        let outcome =
            self.later.iter().rfind(|it| matches!(it.record.event, Event::Outcome { .. }));
        outcome.is_some_and(|outcome| outcome.record.is_blocked_egress())
    }
}

/// What nearly every run has, and nobody looks for.
pub fn is_routine(record: &Record) -> bool {
    match &record.event {
        Event::Decision(decided) => decided.is_routine(),
        Event::Admin { action, .. } => action == "read_content" || action.starts_with("server_"),
        Event::Heartbeat { .. } | Event::Sealed => true,
        _ => false,
    }
}
