//! What a run was asked to do, and whose word that is.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::hold::Tone;
use super::{conversation, run};
use crate::audit::{Damage, Filter, Reader, Search};
use crate::base::heavy;
use crate::base::text::shorten;

use crate::model::run::Run;
use crate::model::{Call, Content, HttpCall, Principal, RecordId};
use crate::store::activity::runs;
use crate::store::log::Order;
use crate::store::{Error, Result};

const MAX_CHARS: usize = 1000;
/// A list reads a prompt for each of its runs.
const MAX_PROMPT_BYTES: usize = 4 << 20;
/// How many of a run's last records are looked at for a call.
const LOOKBACK: usize = 5;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub source: TaskSource,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskSource {
    Token,
    CommandLine,
    /// A user turn in a prompt, which the agent wrote.
    Agent,
}

impl TaskSource {
    pub fn label(self) -> (Tone, &'static str) {
        match self {
            Self::Token => (Tone::Good, "the person's word, in the token"),
            Self::CommandLine => (Tone::Good, "the person's word, on the command line"),
            Self::Agent => (Tone::Warn, "reported by the agent"),
        }
    }
}

impl Task {
    pub fn new(source: TaskSource, text: &str) -> Self {
        Self { source, text: shorten(text.trim(), MAX_CHARS).into() }
    }

    pub fn in_token(actor: &Principal) -> Option<Self> {
        let task = actor.claims.get("task")?;
        Some(Self::new(TaskSource::Token, task.as_str().unwrap_or(&task.to_string())))
    }

    pub fn on_command_line(started: &Run) -> Self {
        Self::new(TaskSource::CommandLine, &run::command(started))
    }

    /// The person's word first. With `only_one`, the first that says more than a program's name.
    pub async fn of_run(reader: &mut Reader, run: &runs::Run, only_one: bool) -> Result<Vec<Self>> {
        let (mut tasks, first) = (Vec::new(), &run.first);
        let mut prompt = first.long_prompt.as_ref().or(first.prompt.as_ref());
        if let Some(Content::Call { actor, call, .. }) =
            content(reader, first.call.as_ref()).await?
        {
            tasks.extend(Self::in_token(&actor));
            // Older records do not say which calls are prompts.
            prompt = prompt.or(first
                .call
                .as_ref()
                .filter(|_| call.as_http().is_some_and(HttpCall::has_prompts_path)));
        } else if let Some(actor) = last_token(reader, &run.subject.actor).await? {
            // Its first call was erased or removed.
            tasks.extend(Self::in_token(&actor));
        }
        if let Some(Content::Run(started)) = content(reader, first.start.as_ref()).await? {
            tasks.push(Self::on_command_line(&started));
        }
        let is_telling = |it: &Self| it.source != TaskSource::CommandLine || it.text.contains(' ');
        if !(only_one && tasks.iter().any(is_telling)) {
            tasks.extend(Self::in_prompt(reader, prompt).await?);
        }
        tasks.dedup_by(|later, earlier| later.text == earlier.text);
        if only_one {
            tasks.sort_by_key(|task| !is_telling(task));
            tasks.truncate(1);
        }
        Ok(tasks)
    }

    async fn in_prompt(reader: &mut Reader, id: Option<&RecordId>) -> Result<Option<Self>> {
        let (Some(id), Some(Content::Call { call, .. })) = (id, content(reader, id).await?) else {
            return Ok(None);
        };
        let mut whole = None;
        if call.is_streamed()
            && let Some(stored) = reader.record(id).await?
        {
            whole = reader.with_body(&stored, &call).await?;
        }
        let said = user_turns(whole.as_ref().unwrap_or(&call)).and_then(|mut turns| turns.pop());
        Ok(said.map(|said| Self::new(TaskSource::Agent, &said)))
    }

    /// For a list.
    pub fn line(&self) -> String {
        let line = Vec::from_iter(self.text.split_whitespace()).join(" ");
        match line.char_indices().nth(120).and_then(|(at, _)| line.get(..at)) {
            Some(start) => format!("{start}…"),
            None => line,
        }
    }
}

/// Who made the last call of a run.
pub(super) async fn last_token(reader: &mut Reader, actor: &str) -> Result<Option<Arc<Principal>>> {
    let mut search = Search::beyond(Filter::actor(actor), None, Order::NewestFirst, &[]);
    let mut seen = 0;
    while !search.is_done() && seen < LOOKBACK {
        let Some(stored) = Damage::default().tolerate(search.step(reader).await)? else { continue };
        seen += 1;
        if stored.record.event.decided().is_some() {
            let Some(Content::Call { actor, .. }) =
                content(reader, Some(&stored.record.id)).await?
            else {
                break;
            };
            return Ok(Some(actor));
        }
    }
    Ok(None)
}

/// One damaged record must not hide a list. The run's own page names it.
pub(super) async fn content(reader: &mut Reader, id: Option<&RecordId>) -> Result<Option<Content>> {
    let Some(id) = id else { return Ok(None) };
    let read = async {
        let Some(stored) = reader.record(id).await? else { return Ok(None) };
        reader.content(&stored).await
    };
    match read.await {
        Err(Error::Unreadable(_)) => Ok(None),
        read => read,
    }
}

/// `None` unless it is a prompt. Agents put their own reminders in tags, which count only if there is nothing else.
pub(super) fn user_turns(call: &Call) -> Option<Vec<String>> {
    let http = call.as_http().filter(|http| !http.path.raw().ends_with("/embeddings"))?;
    let sections = heavy::off_worker(call.weight(), || {
        let reading = http.read_body(MAX_PROMPT_BYTES);
        reading.whole(MAX_PROMPT_BYTES).ok()?;
        conversation::prompt(reading.json().ok()?.shallow_root()?)
    });
    let turns = sections?.into_iter().filter(|it| it.label == "user").map(|section| section.text);
    let (tagged, said): (Vec<_>, Vec<_>) =
        turns.partition(|text| text.trim_start().starts_with('<'));
    Some(if said.is_empty() { tagged } else { said })
}
