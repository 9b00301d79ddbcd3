//! Records in words, for the terminal and the console.

use super::run;
use crate::audit::Stored;
use crate::base::text::{self, word};
use crate::model::{Content, Decided, Disposition, Event};

/// One word for what happened, and one line about it. The line may hold an agent's text.
pub fn headline(stored: &Stored, content: Option<&Content>) -> (String, String) {
    let note = match content {
        Some(Content::Text(text)) => format!(": {text}"),
        Some(Content::Held(held)) => format!(": {}", held.summary),
        Some(Content::Outcome(outcome)) => part(": ", outcome.detail.as_ref()),
        Some(Content::Run(started)) => format!(": {} in {}", run::command(started), started.folder),
        Some(Content::Files(files)) => {
            format!(": {}", Vec::from_iter(files.iter().take(20).map(run::change)).join(", "))
        }
        Some(Content::Account(account)) => format!(": {}", run::totals(account)),
        _ => String::new(),
    };
    let (label, line) = match &stored.record.event {
        Event::Decision(decided) => {
            let call = match content {
                Some(Content::Call { call, .. }) => call.headline(),
                _ => format!("{} {}", decided.action, decided.resource),
            };

            let names = Vec::from_iter(
                decided.rules.iter().chain(&decided.grants).chain(&decided.hold).cloned(),
            );
            let by = if decided.unattended { " by the gateway" } else { "" };
            let names = (!names.is_empty()).then(|| format!("({})", names.join(", ")));
            let shadow =
                part(" shadow: ", decided.shadow.as_ref().map(|other| other.verdict.as_str()));
            (
                label(decided).into(),
                format!("{}{}{by}{shadow}", text::shorten(&call, 200), part(" ", names)),
            )
        }
        Event::Refused { code, resource, count, .. } => {
            let times = (*count > 1).then(|| format!("{count} times"));
            let line = word(code) + &part(" at ", resource.as_ref()) + &part(", ", times);
            ("refused".into(), line)
        }
        Event::Outcome { call, ending, status, bytes, .. } => {
            let reply = status.map(|status| format!("status {status}, {bytes} bytes"));
            (word(ending), format!("call {call}{}", part(", ", reply)))
        }
        Event::Hold { hold, state, voided_by } => {
            ("hold".into(), format!("{hold} is {}", state.in_a_word(*voided_by)))
        }
        Event::Vote { hold, approver, approve, .. } => {
            let choice = if *approve { "approved" } else { "rejected" };
            ("vote".into(), format!("{approver} {choice} {hold}"))
        }
        Event::Grant { grant, hold, calls, expires, .. } => (
            "grant".into(),
            format!(
                "{grant} lets {} like {hold} through until {expires:.0}",
                text::count(*calls, "call")
            ),
        ),
        Event::Evidence { hold } => ("evidence".into(), format!("gathered for {hold}")),
        Event::Admin { action, by, target } => {
            let line =
                format!("{action}{}{}", part(" ", target.as_ref()), part(" by ", by.as_ref()));
            ("admin".into(), line)
        }
        Event::Drift { server } => ("drift".into(), format!("{server} differs from its pins")),
        Event::RunStart => ("run".into(), "started".into()),
        Event::Files { count } => ("files".into(), text::count(*count, "change")),
        Event::RunEnd(ending) => ("run".into(), run::ending(*ending)),
        Event::Rules { snapshot } => ("rules".into(), format!("{snapshot:.12} took effect")),
        Event::Erased { what, count, by, target, before } => {
            let whose = part(" of ", target.as_ref()) + &part(" from before ", *before);
            let line = format!("{} ({count}){whose}{}", word(what), part(" by ", by.as_ref()));
            ("erased".into(), line)
        }
        Event::Heartbeat { witnessed } => {
            ("heartbeat".into(), format!("saw {} other logs grow", witnessed.len()))
        }
        Event::Sealed => ("sealed".into(), "the log was closed".into()),
    };
    let erased = if stored.erased { " [content erased]" } else { "" };
    (label, format!("{line}{}{erased}", text::shorten(&note, 200)))
}

pub(super) fn part(lead: &str, value: Option<impl std::fmt::Display>) -> String {
    value.map(|value| format!("{lead}{value}")).unwrap_or_default()
}

/// What became of a call, in one word.
pub fn label(decided: &Decided) -> &'static str {
    match (decided.disposition, &decided.hold) {
        (Disposition::Forwarded, _) if !decided.grants.is_empty() => "granted",
        (Disposition::Forwarded, None) => "allowed",
        (Disposition::Forwarded, Some(_)) => "released",
        (Disposition::Refused, _) => "denied",
        (Disposition::Quiet, _) => "quiet",
        (Disposition::Pending, _) => "held",
        (Disposition::Rejected, _) => "rejected",
        (Disposition::StoredResult, _) => "collected",
    }
}
