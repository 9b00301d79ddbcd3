//! What led up to a held call: the actor's task, and its last steps.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::task::{Task, TaskSource, user_turns};
use super::timeline;
use crate::audit::{Filter, Reader, Search, Stored};
use crate::base::text::shorten;
use crate::keys::State;
use crate::model::call::git;
use crate::model::{Call, Content, Event, Hold, Principal, RecordId, Verdict};
use crate::store;
use crate::store::log::Order;

const MAX_STEPS: usize = 8;
/// How many decisions are looked at for them, since most of an agent's may be prompts.
const MAX_DECISIONS: usize = 60;

/// How far back they are looked for, in records and queries.
const MAX_SEARCH: usize = 2000;
const MAX_STEP_CHARS: usize = 200;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Context {
    pub task: Vec<Task>,
    /// Newest first.
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub record: RecordId,
    pub time: Timestamp,
    /// Such as "allowed".
    pub label: String,
    pub verdict: Verdict,
    /// It holds the agent's text.
    pub call: String,
}

impl Context {
    /// `time` is that of the hold's call.
    pub async fn load(
        state: &State,
        hold: &Hold,
        actor: &Principal,
        time: Timestamp,
    ) -> store::Result<Self> {
        let mut context = Self::default();
        context.task.extend(Task::in_token(actor));
        let mut reader = Reader::open(state).await?;
        let latest = last_decisions(&mut reader, hold, time).await?;
        let first = Search::of_actor(&actor.id).next(&mut reader).await?;
        if let Some(first) = first.filter(|first| matches!(first.record.event, Event::RunStart))
            && let Some(Content::Run(started)) = reader.content(&first).await?
        {
            context.task.push(Task::on_command_line(&started));
        }
        // Prompts are large, so only the newest to each model is read, and shown.
        let mut models = HashSet::new();
        for stored in &latest {
            let record = &stored.record;
            let Some(decided) = record.event.decided().filter(|decided| !decided.is_routine())
            else {
                continue;
            };
            if context.steps.len() == MAX_STEPS
                || models.contains(&(&decided.action, &decided.resource))
            {
                continue;
            }
            let call = match reader.content(stored).await? {
                Some(Content::Call { call, .. }) if let Some(said) = user_turns(&call) => {
                    if let Some(said) = said.last().filter(|_| models.is_empty()) {
                        context.task.push(Task::new(TaskSource::Agent, said));
                    }
                    models.insert((&decided.action, &decided.resource));
                    format!("The last prompt to {}", decided.resource)
                }
                Some(Content::Call { call, .. }) => in_short(&call),
                _ => format!("{} {}", decided.action, decided.resource),
            };
            let (label, verdict) = (timeline::label(decided).into(), decided.verdict);
            context.steps.push(Step {
                record: record.id.clone(),
                time: record.time,
                label,
                verdict,
                call,
            });
        }
        Ok(context)
    }
}

/// Newest first, apart from those on the hold itself.
async fn last_decisions(
    reader: &mut Reader,
    hold: &Hold,
    time: Timestamp,
) -> store::Result<Vec<Stored>> {
    let until = time.checked_add(Duration::from_millis(1)).ok();
    let filter =
        Filter { until, kind: Some("decision".into()), ..Filter::actor(&hold.subject.actor) };
    let (mut search, mut found) =
        (Search::beyond(filter, None, Order::NewestFirst, &[]), Vec::new());
    for _ in 0..MAX_SEARCH {
        if search.is_done() || found.len() == MAX_DECISIONS {
            break;
        }
        found.extend(search.step(reader).await?.filter(|it| it.record.hold() != Some(&hold.id)));
    }
    Ok(found)
}

/// Its headline, and the start of its arguments.
fn in_short(call: &Call) -> String {
    let arguments = match call {
        Call::Mcp(mcp) => mcp.arguments().map(|json| json.text()),
        // What git sends is for git to read.
        Call::Http(http) if !matches!(git::read(http), Ok(None)) => None,
        Call::Http(http) => {
            str::from_utf8(http.body.bytes()).ok().filter(|text| !text.contains('\0'))
        }
        Call::Tunnel(_) => None,
    };
    let words = arguments.unwrap_or_default().split_whitespace().take(MAX_STEP_CHARS);
    let arguments = String::from_iter(Vec::from_iter(words).join(" ").chars().take(MAX_STEP_CHARS));
    format!("{} {arguments}", shorten(&call.headline(), MAX_STEP_CHARS)).trim_end().into()
}
