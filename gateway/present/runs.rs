//! A page of runs, each with its task in a line.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::hold::Tone;
use super::task::Task;
use crate::audit::{Filter, Reader};
use crate::store::Result;
use crate::store::activity::runs::{Run, RunFilter, RunKey, RunState};
use crate::store::log::Order;

const PAGE: usize = 50;

/// As a form or a command line has it. An empty value stands for any.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunQuery {
    pub agent: String,
    pub person: String,
    pub since: String,
    pub until: String,
    pub state: String,
    /// A list's `older`.
    pub before: String,
    /// A list's `newer`.
    pub after: String,
}

/// A [`RunQuery`] that makes sense.
pub struct RunSelection<'a> {
    pub filter: RunFilter<'a>,
    from: Option<RunKey>,
    order: Order,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunView {
    #[serde(flatten)]
    pub run: Run,
    /// It is content, so only an auditor gets it.
    pub task: Option<Task>,
}

/// Those that began last come first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RunList {
    pub runs: Vec<RunView>,
    pub newer: Option<String>,
    pub older: Option<String>,
}

/// `None` for a value that was left empty.
pub fn parsed<T>(
    text: &str,
    parse: impl Fn(&str) -> std::result::Result<T, String>,
) -> std::result::Result<Option<T>, String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
}

pub fn period(since: &str, until: &str) -> std::result::Result<[Option<Timestamp>; 2], String> {
    let (since, until) = (parsed(since, Filter::since)?, parsed(until, Filter::until)?);
    Filter::check_period(since, until).map(|()| [since, until])
}

pub fn tone(state: &RunState) -> Tone {
    match state {
        RunState::Live => Tone::Good,
        RunState::Waiting => Tone::Warn,
        RunState::Frozen => Tone::Bad,
        RunState::Idle | RunState::Ended | RunState::Erased => Tone::Plain,
    }
}

impl RunQuery {
    pub fn check(&self) -> std::result::Result<RunSelection<'_>, String> {
        let [since, until] = period(&self.since, &self.until)?;
        let state = parsed(&self.state, |text| {
            clap::ValueEnum::from_str(text, true).map_err(|_| {
                format!(
                    "{text:?} is not one of {}",
                    RunState::ALL.map(|it| it.to_string()).join(", ")
                )
            })
        })?;
        let key = |text: &str| {
            let key = text
                .split_once('.')
                .and_then(|(time, actor)| Some((time.parse().ok()?, actor.into())));
            key.ok_or_else(|| format!("{text:?} is not a place in the list"))
        };
        let (from, order) = match parsed(&self.after, key)? {
            Some(after) => (Some(after), Order::OldestFirst),
            None => (parsed(&self.before, key)?, Order::NewestFirst),
        };
        let (agent, person) = (self.agent.trim(), self.person.trim());
        Ok(RunSelection {
            filter: RunFilter { actor: "", agent, person, since, until, state },
            from,
            order,
        })
    }
}

impl RunList {
    /// The caller has brought the counts up to date, and recorded the reading if it wants tasks.
    pub async fn load(
        reader: &mut Reader,
        wanted: &RunSelection<'_>,
        with_tasks: bool,
    ) -> Result<Self> {
        let RunSelection { filter, from, order } = wanted;
        let limit = PAGE as i64 + 1;
        let mut runs = filter.page(reader.db().await?.get(), from.as_ref(), *order, limit).await?;
        let (has_more, has_earlier_page) = (runs.len() > PAGE, from.is_some());
        runs.truncate(PAGE);
        let (has_newer, has_older) = match order {
            Order::NewestFirst => (has_earlier_page, has_more),
            Order::OldestFirst => {
                runs.reverse();
                (has_more, has_earlier_page)
            }
        };
        let place = |run: &Run| format!("{}.{}", run.began.as_millisecond(), run.subject.actor);
        Ok(Self {
            newer: runs.first().filter(|_| has_newer).map(place),
            older: runs.last().filter(|_| has_older).map(place),
            runs: RunView::load_all(reader, runs, with_tasks).await?,
        })
    }
}

impl RunView {
    pub async fn load_all(
        reader: &mut Reader,
        runs: Vec<Run>,
        with_tasks: bool,
    ) -> Result<Vec<Self>> {
        let mut views = Vec::new();
        for run in runs {
            let mut task = None;
            if with_tasks {
                task = Task::of_run(reader, &run, true).await?.pop();
            }
            views.push(Self { run, task });
        }
        Ok(views)
    }
}
