//! One call or event in words, for the console and the terminal alike.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::group::{Group, is_routine};
use crate::audit::{Damage, Reader, Stored};
use crate::base::heavy;
use crate::base::text::{count, sentence, shorten, thousands, word};
use crate::model::flow::ResultKind;
use crate::model::{
    Content, Decided, Disposition, Ending, Event, HoldState, Record, RecordId, Verdict,
};
use crate::policy::Rules;
use crate::present::hold::Tone;
use crate::present::sections::{self, ContentSection};
use crate::present::timeline::{self, part};
use crate::present::turns::{self, Seen};
use crate::store::{Result, grants};

/// How much of a call's content is shown. What is cut is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// None but its title.
    Facts,
    Brief,
    Whole,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Of its first record.
    pub id: RecordId,
    pub time: Timestamp,
    pub actor: Option<String>,
    pub kind: EntryKind,
    /// How it stands, in one word.
    pub label: String,
    pub tone: Tone,
    /// It holds the agent's text, as do the parts.
    pub title: String,
    pub hold: Option<String>,
    pub parts: Vec<Part>,
    /// More may be added to it.
    pub is_open: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    /// A prompt, with the model's reply.
    Turn,
    Call,
    Event,
    Routine,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub kind: PartKind,
    pub label: String,
    pub text: String,
    /// For what happened after the call was made.
    pub time: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartKind {
    /// The gateway's own words. It must not look like the other two, whose labels an agent may choose.
    Fact,
    Content,
    /// Content that is long and seldom read, such as a system prompt.
    Background,
}

/// Words one run's entries in order, and remembers the conversation so far.
pub struct Narrator {
    depth: Depth,
    seen: Seen,
    pub damage: Damage,
}

/// The parts of an entry so far.
struct Parts {
    depth: Depth,
    all: Vec<Part>,
}

impl Depth {
    /// The most sections of one request or reply, and the most characters of each.
    fn limits(self) -> (usize, usize) {
        match self {
            Self::Facts => (0, 0),
            Self::Brief => (20, 1200),
            Self::Whole => (1000, 100_000),
        }
    }
}

impl Part {
    /// What a folded one shows of itself.
    pub fn size(&self) -> String {
        count(self.text.lines().count(), "line")
    }
}

impl Parts {
    fn fact(&mut self, label: &str, text: impl AsRef<str>) {
        let (label, text) = (label.into(), shorten(text.as_ref(), 4096).into());
        self.all.push(Part { kind: PartKind::Fact, label, text, time: None });
    }

    fn later(&mut self, record: &Record, label: &str, text: impl AsRef<str>) {
        self.fact(label, text);
        self.all.last_mut().into_iter().for_each(|part| part.time = Some(record.time));
    }

    fn content(&mut self, kind: PartKind, mut sections: Vec<ContentSection>) {
        if self.depth == Depth::Facts {
            return;
        }
        let (most, chars) = self.depth.limits();
        let left_out = sections.drain(..sections.len().saturating_sub(most)).count();
        if left_out > 0 {
            self.fact("left out", format!("{} before these", count(left_out, "part")));
        }
        for section in sections {
            let is_background = turns::is_setting(&section) || section.label == "thinking";
            self.all.push(Part {
                kind: if is_background { PartKind::Background } else { kind },
                label: shorten(&section.label, 80).into(),
                text: shorten(&section.text, chars).into(),
                time: None,
            });
        }
    }
}

fn tone(label: &str) -> Tone {
    match label {
        "allowed" | "granted" | "released" | "approved" => Tone::Good,
        "held" | "expired" | "voided" | "withdrawn" | "unknown" | "drift" => Tone::Warn,
        "denied" | "refused" | "rejected" | "blocked" => Tone::Bad,
        _ => Tone::Plain,
    }
}

fn label(group: &Group, decided: &Decided) -> &'static str {
    let state = |record: &Record| match record.event {
        Event::Hold { state, .. } => Some(state),
        _ => None,
    };
    let voiding = |record: &Record| match record.event {
        Event::Hold { voided_by, .. } => voided_by,
        _ => None,
    };
    // A rejection lapses too, and is a rejection still.
    let was_rejected = group.records().any(|record| state(record) == Some(HoldState::Rejected));
    match group.records().rev().find_map(state) {
        _ if was_rejected => "rejected",
        _ if group.was_stopped() => "blocked",
        None if is_routine(&group.first.record) => "routine",
        None => timeline::label(decided),
        Some(HoldState::Pending) => "held",
        Some(HoldState::Running | HoldState::Done) => "released",
        Some(state) => state.in_a_word(group.records().find_map(voiding)),
    }
}

impl Narrator {
    pub fn new(depth: Depth) -> Self {
        Self { depth, seen: Seen::default(), damage: Damage::default() }
    }

    pub async fn entry(&mut self, reader: &mut Reader, group: &Group) -> Result<Entry> {
        let mut contents = Vec::new();
        for stored in group.stored() {
            // A release repeats the call.
            let is_needed = contents.is_empty() || stored.record.event.decided().is_none();
            let read = if is_needed { reader.content(stored).await } else { Ok(None) };
            contents.push(self.damage.tolerate(read)?);
        }
        let record = &group.first.record;
        let mut rules = None;
        if let Some(decided) = record.event.decided() {
            match reader.rules(&decided.snapshot).await {
                Ok(compiled) => rules = Some(compiled),
                Err(error) => {
                    self.damage.add(format!("the rules of record {}: {error}", record.id))
                }
            }
        }
        let weight = contents.iter().flatten().map(Content::weight).sum();
        let mut entry = heavy::off_worker(weight, || self.word(group, &contents, rules.as_deref()));
        for id in group.records().filter_map(|it| it.event.decided()).flat_map(|it| &it.grants) {
            let Some(grant) = grants::get(reader.db().await?.get(), id).await? else { continue };
            let approvers =
                Vec::from_iter(grant.votes.iter().map(|vote| &*vote.approver)).join(", ");
            let text = format!("{id}, given by {approvers} on the hold {}", grant.hold);
            entry.parts.push(Part {
                kind: PartKind::Fact,
                label: "grant".into(),
                text,
                time: None,
            });
        }
        Ok(entry)
    }

    fn word(
        &mut self,
        group: &Group,
        contents: &[Option<Content>],
        rules: Option<&Rules>,
    ) -> Entry {
        let Stored { record, erased, .. } = &group.first;
        let content = contents.first().and_then(Option::as_ref);
        let (label, title) = timeline::headline(&group.first, content);
        let mut parts = Parts { depth: self.depth, all: Vec::new() };
        let mut entry = Entry {
            id: record.id.clone(),
            time: record.time,
            actor: record.subject.as_ref().map(|subject| subject.actor.clone()),
            kind: match record.event {
                _ if is_routine(record) => EntryKind::Routine,
                Event::Decision(_) | Event::Refused { .. } => EntryKind::Call,
                _ => EntryKind::Event,
            },
            label,
            tone: Tone::Plain,
            title,
            hold: record.hold().map(str::to_owned),
            parts: Vec::new(),
            is_open: false,
        };
        match (record.event.decided(), content) {
            (Some(decided), _) => {
                self.call(&mut entry, &mut parts, group, decided, contents, rules);
                if *erased {
                    parts.fact("content", "erased");
                }
            }
            // Its title has it.
            (None, Some(Content::Text(text))) if text.len() <= 200 => {}
            (None, Some(content)) => event(&mut parts, content),
            (None, None) => {}
        }
        Entry { tone: tone(&entry.label), parts: parts.all, ..entry }
    }

    fn call(
        &mut self,
        entry: &mut Entry,
        parts: &mut Parts,
        group: &Group,
        decided: &Decided,
        contents: &[Option<Content>],
        rules: Option<&Rules>,
    ) {
        entry.label = label(group, decided).into();
        entry.title = format!("{} {}", decided.action, decided.resource);
        let mut reason = None;
        if let Some(Some(content @ Content::Call { actor, call, history, .. })) = contents.first() {
            entry.title = shorten(&call.headline(), 300).into();
            let summary = contents.iter().flatten().find_map(|content| match content {
                Content::Held(held) if !entry.title.contains(&held.summary) => Some(&held.summary),
                _ => None,
            });
            if let Some(summary) = summary {
                parts.fact("call", std::mem::replace(&mut entry.title, summary.clone()));
            }
            let is_prompt = decided.prompt || rules.is_some_and(|rules| rules.is_prompt(call));
            self.request(entry, parts, content, contents, is_prompt);
            // Only its path says so, and any host can have such a path.
            if entry.kind == EntryKind::Turn && rules.is_some_and(|it| it.model_api(call).is_none())
            {
                entry.title += &format!(" at {}", decided.resource);
            }
            let again = rules.filter(|_| decided.verdict != Verdict::Allow);
            let again = again.and_then(|it| it.decide_after(history, actor, call, entry.time).ok());
            reason = again.filter(|again| again.verdict == decided.verdict).map(|it| it.reason);
        }
        why(parts, decided, reason, rules);
        if let Some(hold) = &group.hold {
            let retries = (hold.retries > 0).then(|| count(hold.retries, "time"));
            parts.fact(
                "hold",
                entry.hold.clone().unwrap_or_default() + &part(", retried ", retries),
            );
        }
        for (stored, content) in group.stored().zip(contents).skip(1) {
            self.sequel(parts, stored, content.as_ref(), entry.kind);
        }
        let has_outcome = group.records().any(|it| matches!(it.event, Event::Outcome { .. }));
        let awaits_outcome = group.was_forwarded() && !has_outcome;
        entry.is_open = awaits_outcome || matches!(entry.label.as_str(), "held" | "approved");
        if awaits_outcome && self.depth != Depth::Facts {
            parts.fact("outcome", "none so far: it is still under way, or its gateway crashed");
        }
        if let Some(Some(Content::Call { gains, .. })) = contents.first()
            && !gains.is_empty()
            && group.was_forwarded()
        {
            parts.fact("labels", format!("the actor gains {}", gains.join(", ")));
        }
    }

    fn request(
        &mut self,
        entry: &mut Entry,
        parts: &mut Parts,
        call: &Content,
        contents: &[Option<Content>],
        is_prompt: bool,
    ) {
        if self.depth == Depth::Facts {
            return;
        }
        // A body that streamed past is recorded with its outcome.
        let has_body = |it: &&Content| matches!(it, Content::Outcome(it) if it.sent.as_ref().is_some_and(|it| !it.kept.0.is_empty()));
        let mut sent =
            sections::request(contents.iter().flatten().find(has_body).unwrap_or(call), is_prompt);
        if turns::is_conversation(&sent) {
            let repeated = self.seen.keep_new(&mut sent);
            let model = sent.extract_if(..1, |first| first.label == "model").next();
            entry.kind = EntryKind::Turn;
            let model = model.as_ref().and_then(|model| model.text.split(", with ").next());
            let title = format!("Prompt to {}", shorten(model.unwrap_or("a model"), 80));
            let target = std::mem::replace(&mut entry.title, title);
            let repeated = (repeated > 0).then(|| count(repeated, "earlier part"));
            parts.fact("call", target + &part(", repeating ", repeated));
        }
        parts.content(PartKind::Content, sent);
    }

    /// What one of a call's later records adds.
    fn sequel(
        &mut self,
        parts: &mut Parts,
        stored: &Stored,
        content: Option<&Content>,
        kind: EntryKind,
    ) {
        let record = &stored.record;
        match (&record.event, content) {
            (Event::Vote { approver, approve, .. }, _) => {
                let choice = if *approve { "approved" } else { "rejected" };
                let note = content
                    .and_then(|it| if let Content::Text(note) = it { Some(note) } else { None });
                parts.later(record, "vote", format!("{approver} {choice}{}", part(": ", note)));
            }
            (Event::Decision(decided), _) => {
                let how = match decided.disposition {
                    Disposition::StoredResult => "the agent collected the result",
                    _ if decided.unattended => "sent by the gateway, as an approver asked",
                    _ if !decided.grants.is_empty() => "sent under a grant",
                    _ => "sent when the agent asked again",
                };
                parts.later(record, "released", how);
            }
            (Event::Hold { voided_by: Some(voiding), .. }, _) => {
                parts.later(record, "hold", voiding.reason())
            }
            (Event::Hold { state, .. }, _) => match state {
                HoldState::Expired => parts.later(record, "hold", "ran out or was voided"),
                HoldState::Unknown => {
                    parts.later(record, "hold", "nobody knows whether it took effect")
                }
                HoldState::Pending if record.commitment.is_none() => {
                    parts.later(record, "hold", "needs further votes");
                }
                _ => {}
            },
            (Event::Outcome { ending, status, bytes, tokens, .. }, _) => {
                let detail = content.and_then(|it| {
                    if let Content::Outcome(it) = it { it.detail.as_ref() } else { None }
                });
                let reply =
                    status.map(|status| format!("status {status}, {} bytes", thousands(bytes)));
                let tokens = tokens.map(|it| {
                    format!("{} tokens in, {} out", thousands(it.input), thousands(it.output))
                });
                let said = word(ending)
                    + &part(", ", reply)
                    + &part(", ", tokens.as_ref())
                    + &part(": ", detail);
                if self.depth != Depth::Facts || *ending != Ending::Completed {
                    parts.later(record, "outcome", said);
                }
                let wanted = content.filter(|_| self.depth != Depth::Facts);
                let mut reply = wanted.map(sections::reply).unwrap_or_default();
                reply.retain(|section| tokens.is_none() || section.label != "tokens");
                if kind == EntryKind::Turn {
                    self.seen.note_reply(&reply);
                }
                parts.content(PartKind::Content, reply);
            }
            (Event::Evidence { .. }, _) => {
                parts.content(
                    PartKind::Background,
                    content.map(sections::passages).unwrap_or_default(),
                );
            }
            _ => {
                let (label, line) = timeline::headline(stored, content);
                parts.later(record, &label, line);
            }
        }
    }
}

/// `reason` is what the agent was told, if that could be worked out again.
fn why(parts: &mut Parts, decided: &Decided, reason: Option<String>, rules: Option<&Rules>) {
    let names = Vec::from_iter(decided.rules.iter().chain(&decided.grants).cloned()).join(", ");
    let reason = match (decided.verdict, decided.disposition) {
        (Verdict::Hold, Disposition::Refused) if decided.hold.is_none() => {
            Some("It needs an approval, and no more holds could be opened.".into())
        }
        (Verdict::Deny, _) if names.is_empty() => reason.or(Some("No rule permits it.".into())),
        _ => reason,
    };
    match reason {
        Some(reason) if names.is_empty() => parts.fact("reason", reason),
        Some(reason) => parts.fact("reason", format!("{} ({names})", sentence(&reason))),
        None if names.is_empty()
            || parts.depth != Depth::Whole
                && decided.verdict == Verdict::Allow
                && decided.grants.is_empty() => {}
        None => parts.fact("rules", names),
    }
    if let Some(shadow) = &decided.shadow {
        parts.fact("shadow", format!("the shadow policy would {}", shadow.verdict.as_str()));
    }
    if let Some(rules) =
        rules.filter(|_| decided.verdict != Verdict::Allow || parts.depth == Depth::Whole)
    {
        parts.content(PartKind::Background, sections::texts_of(rules, decided));
    }
}

fn event(parts: &mut Parts, content: &Content) {
    let mut sections = sections::passages(content);
    match content {
        Content::Run(_) => {
            let labels = ResultKind::ALL.map(ResultKind::label).join(", ");
            parts.fact("labels", format!("the actor starts with {labels}"));
            parts.content(PartKind::Background, sections);
        }
        // First their names, then their diffs.
        Content::Files(_) => {
            let diffs = sections.split_off(sections.len().min(1));
            parts.content(PartKind::Content, sections);
            parts.content(PartKind::Background, diffs);
        }
        _ => parts.content(PartKind::Content, sections),
    }
}
