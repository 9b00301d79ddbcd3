//! What a run was asked to do, and whose word that is.

use serde::{Deserialize, Serialize};

use super::hold::Tone;
use super::{conversation, run};
use crate::audit::Reader;
use crate::base::heavy;
use crate::base::text::shorten;
use crate::model::call::MAX_DECODED;
use crate::model::run::Run;
use crate::model::{Call, Content, HttpCall, Principal, RecordId};
use crate::store::activity::runs::FirstRecords;
use crate::store::{Error, Result};

const MAX_CHARS: usize = 1000;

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
    pub async fn of_run(
        reader: &mut Reader,
        first: &FirstRecords,
        only_one: bool,
    ) -> Result<Vec<Self>> {
        let mut tasks = Vec::new();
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

/// `None` unless it is a prompt. Agents put their own reminders in tags, and those are left out.
pub(super) fn user_turns(call: &Call) -> Option<Vec<String>> {
    let http = call.as_http()?;
    let sections = heavy::off_worker(call.weight(), || {
        conversation::prompt(http.read_body(MAX_DECODED).json().ok()?.shallow_root()?)
    });
    let is_said = |it: &super::sections::ContentSection| {
        it.label == "user" && !it.text.trim_start().starts_with('<')
    };
    Some(sections?.into_iter().filter(is_said).map(|section| section.text).collect())
}
