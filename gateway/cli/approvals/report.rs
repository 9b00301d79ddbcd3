//! Holds and freezes as the terminal shows them.

use std::fmt::Write;

use miette::Result;
use serde::Serialize;

use crate::base::text;
use crate::cli::output::{self, OutputFormat, print};
use crate::model::{Freeze, HoldState};
use crate::present::hold::{Detail, View, span};
use crate::present::lookalikes::annotated;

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
            view.headline(),
        ]
    });
    output::table(["ID", "ACTOR", "GROUP", "VOTES", "LEFT", "CALL"], rows);
    Ok(())
}

/// Each line of the call is set behind a bar, so that none can pass for one of the facts above it.
pub fn hold(Detail { view, ran_before, call }: &Detail) -> String {
    let mut shown = String::new();
    let mut fact = |name: &str, value: &str| {
        let _ = writeln!(shown, "{name:9}{}", text::line(value));
    };
    fact("Hold", &format!("{} ({})", view.id, view.state.as_str()));
    fact("Asks", &view.headline());
    fact("Agent", &annotated(&view.subject.agent));
    fact("Actor", &annotated(&view.subject.actor));
    view.subject.person.iter().for_each(|person| fact("For", &annotated(person)));
    for need in &view.needs {
        fact("Rule", format!("{}. {}", need.rule, need.reason.as_deref().unwrap_or("")).trim_end());
        let cast = need.counted();
        let by = need.approvers.join(", ");
        fact("Votes", format!("{cast} of {} from {}  {by}", need.quorum, need.group).trim_end());
    }
    view.rejected_by.iter().for_each(|name| fact("Rejecter", name));
    view.reason.iter().for_each(|reason| fact("Reason", reason));
    fact("Opened", &format!("{:.0}", view.created));
    fact("Expires", &format!("{:.0}", view.expires));
    fact("Digest", &view.digest);
    if let Some(time) = ran_before {
        fact("Notice", &format!("An identical call already ran, at {time:.0}."));
    }
    if let Some(call) = call {
        for line in annotated(&call.transcript()).trim_end_matches('\n').split('\n') {
            let _ = write!(shown, "\n│ {line}");
        }
    }
    shown
}

pub fn vote(view: &View) -> String {
    let standing = match view.state {
        HoldState::Pending => format!("still pending, with {} votes", view.votes()),
        state => state.as_str().into(),
    };
    format!("{} is {standing}: {}", view.id, view.headline())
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
