//! Holds and freezes as the terminal shows them.

use miette::Result;
use serde::Serialize;

use crate::base::text;
use crate::cli::output::{self, OutputFormat, print};
use crate::model::{Freeze, HoldState};
use crate::present::detail::Detail;
use crate::present::grant::GrantView;
use crate::present::hold::{View, span};
use crate::present::layout::{Addresses, CallLayout};
use crate::present::lookalikes::annotated;
use crate::present::{evidence, padding};

pub fn queue(views: &[View], format: OutputFormat) -> Result<()> {
    if format == OutputFormat::Json {
        return views.iter().try_for_each(output::json);
    }
    if views.is_empty() {
        print("Nothing is waiting.");
        return Ok(());
    }
    let now = jiff::Timestamp::now();
    let rows = views.iter().map(|view| {
        [
            view.id.clone(),
            annotated(&view.subject.actor),
            view.groups(),
            view.votes(),
            span(view.expires.duration_since(now).as_secs()),
            format!("{}{}", if view.run_ended { "(run ended) " } else { "" }, view.headline()),
        ]
    });
    output::table(["ID", "ACTOR", "GROUP", "VOTES", "LEFT", "CALL"], rows);
    Ok(())
}

/// How much of one value [`brief`] shows.
const MAX_VALUE_CHARS: usize = 1000;

/// The facts of a hold, what stands out in its call, and then all of that call.
pub fn whole(detail: &Detail) -> String {
    let layout = detail.call.as_deref().map(CallLayout::of).unwrap_or_default();
    let mut parts = vec![facts(detail, &layout), behind_bar(key_points(detail, &layout))];
    // A push's pack is compressed, so its bytes tell nothing.
    if let Some(call) = detail.call.as_ref().filter(|_| layout.refs.is_empty()) {
        let transcript = annotated(&call.transcript());
        let lines = transcript.trim_end_matches('\n').split('\n');
        parts.push(lines.map(|line| format!("│ {}\n", text::block(line))).collect());
    } else {
        parts.push(behind_bar(fields(&layout)));
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n").trim_end().into()
}

/// The same with long values cut, and with the facts last, where a screen still shows them.
pub fn brief(detail: &Detail) -> String {
    let layout = detail.call.as_deref().map(CallLayout::of).unwrap_or_default();
    let mut lines = fields(&layout);
    lines.extend(layout.cuts.iter().cloned());
    lines.extend(key_points(detail, &layout));
    format!("{}\n{}", behind_bar(lines), facts(detail, &layout))
}

/// Each line of the agent's is set behind a bar, so that none can pass for one of the facts.
fn behind_bar(lines: Vec<String>) -> String {
    let lines = lines.iter().map(|line| annotated(&padding::folded(line)));
    lines.map(|line| format!("│ {}\n", text::block(&line).replace('\n', "\n│   "))).collect()
}

fn fields(layout: &CallLayout) -> Vec<String> {
    let headers = layout.headers.iter().filter(|_| !layout.has_only_routine_headers());
    let fields = headers.chain(layout.sections.iter().flat_map(|section| &section.fields));
    let lines = fields.map(|field| {
        format!(
            "{}: {}",
            field.name,
            text::shorten(&padding::folded(&field.value), MAX_VALUE_CHARS)
        )
    });
    let target = format!("{} {}{}", layout.verb, layout.place, layout.rest);
    [target].into_iter().filter(|_| !layout.verb.is_empty()).chain(lines).collect()
}

/// What no padding may hide.
fn key_points(detail: &Detail, layout: &CallLayout) -> Vec<String> {
    let mut lines = Vec::new();
    for edit in &layout.edits {
        lines.push(format!("Edit {}", edit.title));
        lines.extend(evidence::diff_lines(&edit.diff));
    }
    lines.extend((!layout.edits.is_empty()).then(|| layout.edit_totals()));
    let addresses = |lead: &str, group: &Addresses| {
        let more = if group.left_out() > 0 { ", …" } else { "" };
        format!("{lead} {} ({}): {}{more}", group.field, group.count, group.listed.join(", "))
    };
    lines.extend(layout.notable.mentioned.iter().map(|group| addresses("Addresses in", group)));
    lines.extend(layout.notable.recipients.iter().map(|group| addresses("Recipients in", group)));
    lines.extend(detail.evidence.iter().flat_map(|found| evidence::lines(found)));
    for update in layout.refs.iter().rev() {
        let verb = if update.deletes() {
            "Delete"
        } else if update.creates() {
            "Create"
        } else {
            "Move"
        };
        lines.push(format!("{verb} {} ({:.10} to {:.10})", update.name, update.old, update.new));
    }
    lines.extend(layout.notable.secrets.iter().map(|secret| {
        format!(
            "{} in {}: {}{}…{}",
            secret.kind, secret.field, secret.before, secret.start, secret.after
        )
    }));
    lines
}

fn facts(detail: &Detail, layout: &CallLayout) -> String {
    let Detail { view, context, .. } = detail;
    let mut shown = String::new();
    let mut fact =
        |name: &str, value: &str| shown += &format!("{name:9}{}\n", text::line(value.trim_end()));
    fact("Hold", &format!("{} ({})", view.id, view.state_in_a_word()));
    fact("Asks", &padding::folded(&view.headline()));
    fact("Agent", &annotated(&view.subject.agent));
    fact("Actor", &annotated(&view.subject.actor));
    view.subject.person.iter().for_each(|person| fact("For", &annotated(person)));
    for task in &context.task {
        fact(
            "Task",
            &format!("({}) {}", task.source.label().1, annotated(&padding::folded(&task.text))),
        );
    }
    for step in context.steps.iter().rev() {
        fact("Before", &format!("{}: {}", step.label, annotated(&step.call)));
    }
    for need in &view.needs {
        fact("Rule", &format!("{}. {}", need.rule, need.reason.as_deref().unwrap_or("")));
    }
    for tally in view.by_group() {
        let by = Vec::from_iter(tally.approvers.iter().map(String::as_str)).join(", ");
        fact(
            "Votes",
            &format!("{} of {} from {}  {by}", tally.counted(), tally.quorum, tally.group),
        );
    }
    view.notes.iter().for_each(|note| fact("Note", &format!("{}: {}", note.approver, note.text)));
    view.rejected_by.iter().for_each(|name| fact("Rejecter", name));
    view.reason.iter().for_each(|reason| fact("Reason", reason));
    if view.state != HoldState::Pending {
        let (_, label, meaning) = view.standing();
        let why = view.outcome.as_ref().and_then(|outcome| outcome.detail.as_deref());
        fact("Status", &format!("{label}. {meaning} {}", why.unwrap_or_default()));
    }
    fact("Opened", &format!("{:.0}", view.created));
    match view.voiding() {
        Some(_) => fact("Ended", &format!("{:.0}", view.changed)),
        None => fact("Expires", &format!("{:.0}", view.expires)),
    }
    fact("Digest", &view.digest);
    if let Some(offer) = &detail.offer {
        let longest = span(offer.longest_seconds.cast_signed());
        fact(
            "Grant",
            &format!(
                "One of up to {longest} would cover: {} {}",
                annotated(&offer.covers),
                offer.caveat
            ),
        );
    }
    layout.warnings.iter().chain(&notices(detail)).for_each(|notice| fact("Notice", notice));
    shown
}

fn notices(detail: &Detail) -> Vec<String> {
    let mut all = Vec::from_iter(detail.lack_of_evidence().map(String::from));
    all.extend(
        detail.ran_before.map(|time| format!("An identical call already ran, at {time:.0}.")),
    );
    all.extend(detail.cannot_grant.iter().map(|why| format!("No grant can be given. {why}")));
    match &detail.cannot_run {
        _ if !detail.is_open() => {}
        Some(why) => all.push(format!("The gateway cannot send this call itself. {why}")),
        None if detail.view.run_ended => {
            all.push("Its run has ended, so it is sent only if you approve with --run.".into())
        }
        None => {}
    }
    all
}

pub fn grants(grants: &[GrantView], format: OutputFormat) -> Result<()> {
    if format == OutputFormat::Json {
        return grants.iter().try_for_each(output::json);
    }
    if grants.is_empty() {
        print("No grant is in force.");
        return Ok(());
    }
    let now = jiff::Timestamp::now();
    let rows = grants.iter().map(|grant| {
        [
            grant.id.clone(),
            grant.rules.join(", "),
            format!("{} of {}", grant.used, grant.calls),
            span(grant.expires.duration_since(now).as_secs()),
            annotated(grant.covers.as_deref().unwrap_or(&grant.subject.actor)),
        ]
    });
    output::table(["ID", "RULE", "USED", "LEFT", "COVERS"], rows);
    Ok(())
}

pub fn freezes(freezes: &[Freeze], format: OutputFormat) -> Result<()> {
    #[derive(Serialize)]
    struct Listed<'a> {
        id: String,
        #[serde(flatten)]
        freeze: &'a Freeze,
    }
    if format == OutputFormat::Json {
        let mut listed =
            freezes.iter().map(|freeze| Listed { id: freeze.scope.to_string(), freeze });
        return listed.try_for_each(|listed| output::json(&listed));
    }
    let rows =
        freezes.iter().map(|f| [f.scope.to_string(), f.by.clone(), format!("{:.0}", f.since)]);
    output::table(["FROZEN", "BY", "SINCE"], rows);
    Ok(())
}

pub fn unsent(views: &[View]) {
    if !views.is_empty() {
        print(
            "\nApproved, and not sent. `approve ID --run` sends one, and `reject ID` takes it back:",
        );
    }
    for view in views {
        print(text::line(&format!("{}  {}", view.id, view.headline())));
    }
}
