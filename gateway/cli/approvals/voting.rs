//! Casts a vote, and says what came of it.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use miette::Result;

use super::backend::ApprovalBackend;
use crate::approval::{Approve, Choice};
use crate::base::text;
use crate::cli::output::print;
use crate::model::HoldState;
use crate::present::hold::{Tone, View, span};
use crate::present::lookalikes::annotated;

const POLL: Duration = Duration::from_millis(200);
/// A running gateway takes a call up well within this time.
const TAKEN_UP_WITHIN: Duration = Duration::from_secs(15);

/// It fails if the gateway was to send the call, and that did not end well.
pub async fn cast(
    backend: &ApprovalBackend,
    id: &str,
    digest: Option<String>,
    choice: Choice,
) -> Result<ExitCode> {
    let offers_grant = matches!(choice, Choice::Approve(Approve { grant: Some(_), .. }));
    let view = backend.vote(id, digest, choice).await?;
    let standing = match view.state {
        HoldState::Pending => format!("still pending, with {} votes", view.votes()),
        state => state.as_str().into(),
    };
    say(&format!("{} is {standing}: {}", view.id, view.headline()));
    if view.state == HoldState::Pending {
        say(&format!("Still needed: {}.", view.still_needed()));
    } else if offers_grant && let Some(grant) = backend.detail(id).await?.grant {
        let lasts = span(grant.expires.duration_since(grant.created).as_secs());
        let covers = annotated(grant.covers.as_deref().unwrap_or_default());
        say(&format!(
            "The grant {} lets {} through in the next {lasts}. {covers}",
            grant.id,
            text::count(grant.calls, "more call")
        ));
    }
    if view.is_being_sent() {
        return follow(backend, view).await;
    }
    if view.state == HoldState::Approved && view.run_ended {
        say(&match backend.detail(id).await?.cannot_run {
            Some(why) => {
                format!("Its run has ended, and the gateway cannot send this call itself. {why}")
            }
            None => format!(
                "Its run has ended, so nothing is sent until you run: tollhouse approvals approve {id} --run"
            ),
        });
    }
    Ok(ExitCode::SUCCESS)
}

async fn follow(backend: &ApprovalBackend, mut view: View) -> Result<ExitCode> {
    let began = Instant::now();
    while view.is_being_sent() {
        if view.state == HoldState::Approved && began.elapsed() > TAKEN_UP_WITHIN {
            let until = view.expires;
            say(&format!(
                "No gateway has taken it up yet. It is sent if one starts before {until:.0}, as by \
                 `tollhouse serve` or `run`, unless you reject it first."
            ));
            return Ok(ExitCode::FAILURE);
        }
        tokio::time::sleep(POLL).await;
        view = backend.detail(&view.id).await?.view;
    }
    let (tone, label, meaning) = view.standing();
    let was_sent = matches!(view.state, HoldState::Done | HoldState::Unknown);
    say(&if was_sent {
        format!("{label}. {meaning}")
    } else {
        format!("Not sent. The hold is {}.", view.state_in_a_word())
    });
    if view.state == HoldState::Pending {
        say(&format!("Today's rules ask for more votes: {}.", view.still_needed()));
    } else if view.state == HoldState::Done && tone != Tone::Good {
        say(&format!("Read the answer with: tollhouse approvals reply {}", view.id));
    }
    let why = view.outcome.as_ref().and_then(|outcome| outcome.detail.as_ref());
    view.reason.iter().chain(why).for_each(|line| say(line));
    Ok(if was_sent && tone == Tone::Good { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn say(line: &str) {
    print(text::line(line));
}
