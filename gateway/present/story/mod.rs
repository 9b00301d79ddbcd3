//! A run as a story: its task, then each model turn with the calls that followed from it.

mod entry;
pub mod find;
mod group;
mod pages;
mod place;

use std::collections::HashMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::runs::parsed;
use super::task::Task;
use super::timeline::part;
use crate::audit::{Damage, Filter, Reader, Search, Stored};
use crate::base::text::count;
use crate::model::{Event, RecordId};
use crate::store::Result;
use crate::store::activity::runs::{Run, RunFilter};
use crate::store::activity::{About, holds};
use crate::store::log::{Order, SortKey};
pub use entry::{Depth, Entry, EntryKind, Narrator, Part, PartKind};
pub use group::Group;
use pages::Pager;
pub use place::Place;

/// A record may commit after newer ones, so a run's version covers its last few.
const VERSION_RECORDS: usize = 16;
/// How many agents and people one actor's id is shown to have stood for.
const MAX_SUBJECTS: i64 = 20;

/// One page of a run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Story {
    /// Nearly always one. There are more if tokens gave the actor's id to other agents or people.
    pub runs: Vec<Run>,
    pub task: Vec<Task>,
    pub erasure: Option<Erasure>,
    /// Retention has removed its first records, which its counts still include.
    pub is_cut: bool,
    pub entries: Vec<Entry>,
    pub damage: Damage,
    /// The `before` of the page before, and the `after` of the next.
    pub earlier: Option<String>,
    pub later: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Erasure {
    pub by: Option<String>,
    pub time: Timestamp,
}

/// Which page is wanted, as a URL says it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PageQuery {
    pub after: String,
    pub before: String,
}

pub enum Page {
    First,
    After(SortKey),
    Before(SortKey),
}

/// One entry, or routine ones that are folded into a line.
pub struct Item<'a> {
    pub entries: &'a [Entry],
    pub is_folded: bool,
    /// It follows from the model's turn above.
    pub is_nested: bool,
}

impl PageQuery {
    pub fn check(&self) -> std::result::Result<Page, String> {
        Ok(match (parsed(&self.after, str::parse)?, parsed(&self.before, str::parse)?) {
            (Some(Place(after)), _) => Page::After(after),
            (None, Some(Place(before))) => Page::Before(before),
            (None, None) => Page::First,
        })
    }
}

impl Story {
    pub const CUT: &str = "Its first records were removed for their age. Its counts include them.";

    /// The caller has brought the counts up to date, and recorded the reading.
    pub async fn load(
        reader: &mut Reader,
        actor: &str,
        page: &Page,
        depth: Depth,
    ) -> Result<Option<Self>> {
        let filter = RunFilter { actor, ..RunFilter::default() };
        let mut runs =
            filter.page(reader.db().await?.get(), None, Order::OldestFirst, MAX_SUBJECTS).await?;
        runs.retain(|run| run.subject.actor == actor);
        let Some(first) = runs.first() else { return Ok(None) };
        let task = Task::of_run(reader, first, false).await?;
        let is_cut = match &first.first.call {
            Some(call) => matches!(reader.record(call).await, Ok(None)),
            None => false,
        };

        let mut narrator = Narrator::new(depth);
        let mut pager =
            Pager { reader, damage: &mut narrator.damage, actor, holds: HashMap::new() };
        let (after, before) = match page {
            Page::First => (None, None),
            Page::After(after) => (Some(after.clone()), None),
            Page::Before(before) => (pager.start_of_page(before).await?, Some(before)),
        };
        let (mut groups, has_more) = pager.onward(after.as_ref(), before).await?;
        let earlier = after.clone().map(Place::just_after);
        let later =
            groups.last().map(|it| it.first.sort_key()).or(after.clone()).filter(|_| has_more);
        let earlier_prompts = match &earlier {
            Some(Place(before)) => pager.earlier_prompts(before).await?,
            None => Vec::new(),
        };

        let notes = holds::notes(reader.db().await?.get(), actor, &runs).await?;
        for note in read_all(reader, &mut narrator.damage, notes).await? {
            let key = note.sort_key();
            if after.as_ref().is_none_or(|it| key > *it)
                && later.as_ref().is_none_or(|it| key <= *it)
            {
                groups.push(Group::alone(note));
            }
        }
        groups.sort_by_key(|group| group.first.sort_key());
        let mut entries = Vec::new();
        for group in earlier_prompts.iter().chain(&groups) {
            entries.push(narrator.entry(reader, group).await?);
        }
        Ok(Some(Self {
            runs,
            task,
            erasure: Erasure::of(reader, actor).await?,
            is_cut,
            entries: entries.split_off(earlier_prompts.len()),
            damage: narrator.damage,
            earlier: earlier.map(|place| place.to_string()),
            later: later.map(|key| Place(key).to_string()),
        }))
    }

    pub fn items(&self) -> Vec<Item<'_>> {
        let is_routine = |entry: &Entry| entry.kind == EntryKind::Routine;
        let mut has_turn = false;
        let chunks = self.entries.chunk_by(|one, next| is_routine(one) && is_routine(next));
        let mut items = Vec::new();
        for entries in chunks {
            let kind = entries.first().map(|entry| entry.kind);
            has_turn |= kind == Some(EntryKind::Turn);
            let is_nested = has_turn && matches!(kind, Some(EntryKind::Call | EntryKind::Routine));
            items.push(Item { entries, is_folded: kind == Some(EntryKind::Routine), is_nested });
        }
        items
    }
}

impl Item<'_> {
    /// What stands for folded entries.
    pub fn summary(&self) -> String {
        format!(
            "{}: handshakes, lists, telemetry or servers' output",
            count(self.entries.len(), "routine step")
        )
    }
}

impl Erasure {
    pub async fn of(reader: &mut Reader, actor: &str) -> Result<Option<Self>> {
        let ids = holds::related(reader.db().await?.get(), About::ErasedActor, actor).await?;
        let last = read_all(reader, &mut Damage::default(), ids).await?.pop();
        Ok(last.and_then(|Stored { record, .. }| match record.event {
            Event::Erased { by, .. } => Some(Self { by, time: record.time }),
            _ => None,
        }))
    }
}

impl std::fmt::Display for Erasure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (by, time) =
            (part(" by ", self.by.as_ref()), self.time.strftime("%Y-%m-%d %H:%M:%S UTC"));
        write!(
            f,
            "This run's content was erased{by} at {time}. Its records remain, as does any later content."
        )
    }
}

async fn read_all(
    reader: &mut Reader,
    damage: &mut Damage,
    ids: impl IntoIterator<Item = RecordId>,
) -> Result<Vec<Stored>> {
    let mut found = Vec::new();
    for id in ids {
        found.extend(damage.tolerate(reader.record(&id).await)?);
    }
    Ok(found)
}

/// Changes when the run does. It reads no content. Ask for it before the story, or a change is missed.
pub async fn version(reader: &mut Reader, actor: &str) -> Result<String> {
    let mut search = Search::beyond(Filter::actor(actor), None, Order::NewestFirst, &[]);
    let (mut hasher, mut seen) = (blake3::Hasher::new(), 0);
    while !search.is_done() && seen < VERSION_RECORDS {
        if let Some(stored) = Damage::default().tolerate(search.step(reader).await)? {
            hasher.update(format!("{} {}\n", stored.record.id, stored.erased).as_bytes());
            seen += 1;
        }
    }
    let (filter, mut db) = (RunFilter { actor, ..RunFilter::default() }, reader.db().await?);
    let runs = filter.newest(db.get(), MAX_SUBJECTS).await?;
    let states = Vec::from_iter(runs.iter().map(|run| &run.states));
    let notes = holds::notes(db.get(), actor, &runs).await?.len();
    hasher.update(format!("{states:?} {notes}").as_bytes());
    Ok(hasher.finalize().to_hex().chars().take(16).collect())
}
