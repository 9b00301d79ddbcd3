//! Gathers one page of a run's calls, from a place onward or back.

use std::collections::{HashMap, HashSet};

use super::group::{Group, is_routine};
use crate::audit::{Damage, Filter, Reader, Search, Stored};
use crate::model::{Disposition, Event, Record};
use crate::store::Result;
use crate::store::activity::holds::{self, CountedHold};
use crate::store::log::{Order, SortKey};

/// A page has about 50 calls, or fewer prompts, which are long to read.
const PAGE_WEIGHT: usize = 200;
/// How many records beyond a page are searched for its calls' outcomes, before each is looked for alone.
const LOOKAHEAD: usize = 200;
/// How many prompts before a page are read to know what its own repeat, and among how many records.
const EARLIER_PROMPTS: usize = 3;
const LOOKBACK: usize = 300;

pub(super) struct Pager<'a> {
    pub reader: &'a mut Reader,
    pub damage: &'a mut Damage,
    pub actor: &'a str,
    pub holds: HashMap<String, Option<CountedHold>>,
}

fn weight(record: &Record) -> usize {
    match record.event.decided() {
        _ if is_routine(record) => 1,
        Some(decided) if decided.prompt => 10,
        _ => 4,
    }
}

impl Pager<'_> {
    /// The calls after a place: a page of them, or all that lie `before` another. Says whether more follow.
    pub async fn onward(
        &mut self,
        after: Option<&SortKey>,
        before: Option<&SortKey>,
    ) -> Result<(Vec<Group>, bool)> {
        let mut search = self.search(after, Order::OldestFirst);
        let (mut groups, mut total, mut beyond) = (Vec::<Group>::new(), 0, 0);
        let (mut unanswered, mut calls) = (HashMap::new(), HashSet::new());
        while beyond == 0 || beyond < LOOKAHEAD && !unanswered.is_empty() {
            let Some(stored) = self.next(&mut search).await? else {
                unanswered.clear();
                break;
            };
            let record = &stored.record;
            calls.extend(record.event.decided().map(|_| record.id.clone()));
            beyond += usize::from(beyond > 0);
            let is_first = match &record.event {
                Event::Outcome { call, .. } if let Some(at) = unanswered.remove(call) => {
                    groups
                        .get_mut::<usize>(at)
                        .into_iter()
                        .for_each(|group| group.later.push(stored.clone()));
                    false
                }
                // Retention has removed its call.
                Event::Outcome { call, .. } => after.is_none() && !calls.contains(call),
                _ => self.is_first(record).await?,
            };
            let is_full =
                before.map_or(total >= PAGE_WEIGHT, |before| stored.sort_key() >= *before);
            if is_first && is_full {
                beyond += 1;
            } else if is_first {
                total += weight(record);
                if record.event.decided().is_some_and(|it| it.disposition == Disposition::Forwarded)
                {
                    unanswered.insert(record.id.clone(), groups.len());
                }
                groups.push(self.group(stored).await?);
            }
        }
        for at in unanswered.into_values() {
            let Some(group) = groups.get_mut(at) else { continue };
            group.later.extend(self.damage.tolerate(self.reader.outcome(&group.first).await)?);
        }
        Ok((groups, beyond > 0))
    }

    /// The place after which the page that ends `before` another begins. `None` is the run's start.
    pub async fn start_of_page(&mut self, before: &SortKey) -> Result<Option<SortKey>> {
        let (mut search, mut total) = (self.search(Some(before), Order::NewestFirst), 0);
        while let Some(stored) = self.next(&mut search).await? {
            if self.is_first(&stored.record).await? {
                if total >= PAGE_WEIGHT {
                    return Ok(Some(stored.sort_key()));
                }
                total += weight(&stored.record);
            }
        }
        Ok(None)
    }

    /// The last prompts before a place, oldest first.
    pub async fn earlier_prompts(&mut self, before: &SortKey) -> Result<Vec<Group>> {
        let (mut search, mut prompts) = (self.search(Some(before), Order::NewestFirst), Vec::new());
        for _ in 0..LOOKBACK {
            let Some(stored) = self.next(&mut search).await? else { break };
            if stored.record.event.decided().is_some_and(|it| it.prompt && it.hold.is_none()) {
                let group = Group::around(self.reader, stored, false).await.map(Some);
                prompts.extend(self.damage.tolerate(group)?);
            }
            if prompts.len() == EARLIER_PROMPTS {
                break;
            }
        }
        prompts.reverse();
        Ok(prompts)
    }

    fn search(&self, from: Option<&SortKey>, order: Order) -> Search {
        Search::beyond(Filter::actor(self.actor), from.cloned(), order, &[])
    }

    async fn next(&mut self, search: &mut Search) -> Result<Option<Stored>> {
        while !search.is_done() {
            if let Some(stored) = self.damage.tolerate(search.step(self.reader).await)? {
                return Ok(Some(stored));
            }
        }
        Ok(None)
    }

    /// Whether an entry begins with it.
    async fn is_first(&mut self, record: &Record) -> Result<bool> {
        let is_outcome = matches!(record.event, Event::Outcome { .. });
        Ok(!is_outcome && self.hold(record).await?.is_none_or(|hold| hold.call == record.id))
    }

    async fn hold(&mut self, record: &Record) -> Result<Option<CountedHold>> {
        let Some(id) = record.hold() else { return Ok(None) };
        if !self.holds.contains_key(id) {
            let hold = holds::get(self.reader.db().await?.get(), id).await?;
            self.holds.insert(id.into(), hold);
        }
        Ok(self.holds.get(id).cloned().flatten())
    }

    async fn group(&mut self, first: Stored) -> Result<Group> {
        let Some(hold) = self.hold(&first.record).await? else { return Ok(Group::alone(first)) };
        let whole = Group::of_hold(self.reader, first.clone(), hold).await.map(Some);
        Ok(self.damage.tolerate(whole)?.unwrap_or(Group::alone(first)))
    }
}
