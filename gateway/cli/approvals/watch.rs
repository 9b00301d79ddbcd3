//! `tollhouse approvals watch`: holds as they come, one at a time.

mod keyboard;

use std::collections::HashSet;
use std::time::Duration;

use miette::Result;

use super::backend::ApprovalBackend;
use super::{report, voting};
use crate::approval::{Approve, Choice};
use crate::base::config::Period;
use crate::base::text;
use crate::cli::output::print;
use crate::model::{GrantTerms, HoldState};
use crate::present::detail::Detail;
use keyboard::Keyboard;

const POLL: Duration = Duration::from_millis(500);

enum Next {
    Hold,
    Quit,
}

pub async fn run(backend: &ApprovalBackend) -> Result<()> {
    let mut keyboard = Keyboard::open()?;
    let mut passed = HashSet::new();
    // It says once that it waits, and once what keeps it from looking.
    let mut said = String::new();
    loop {
        let shown = async {
            let pending = backend.pending().await?;
            passed.retain(|id| pending.iter().any(|view| view.id == *id));
            let Some(view) = pending.iter().find(|view| !passed.contains(&view.id)) else {
                return Ok(None);
            };
            let next = decide(backend, &mut keyboard, &view.id).await?;
            passed.insert(view.id.clone());
            miette::Result::<_>::Ok(Some(next))
        };
        let status = match shown.await {
            Ok(Some(Next::Quit)) => return Ok(()),
            Ok(Some(Next::Hold)) => String::new(),
            Ok(None) => "Waiting for holds. q quits.".into(),
            Err(error) => format!("Cannot look for holds, and will try again: {error}"),
        };
        if status != said && !status.is_empty() {
            print(text::line(&status));
        }
        said = status;
        if !said.is_empty()
            && matches!(tokio::time::timeout(POLL, keyboard.key()).await, Ok(None | Some(b'q')))
        {
            return Ok(());
        }
    }
}

async fn decide(backend: &ApprovalBackend, keyboard: &mut Keyboard, id: &str) -> Result<Next> {
    let mut detail = backend.detail(id).await?;
    print(format_args!("\x07\n{}", report::brief(&detail)));
    loop {
        // A key that was pressed before this was on the screen is not meant for it.
        keyboard.forget();
        print(keys(&detail));
        let key = tokio::select! {
            key = keyboard.key() => key,
            changed = next_change(backend, &detail) => {
                detail = changed?;
                if detail.view.state != HoldState::Pending {
                    print(format_args!("{id} is now {}.", detail.view.state_in_a_word()));
                    return Ok(Next::Hold);
                }
                print(format_args!("\n{}", report::brief(&detail)));
                continue;
            }
        };
        match key {
            None | Some(b'q') => return Ok(Next::Quit),
            Some(b'n') => return Ok(Next::Hold),
            Some(b'v') => print(report::whole(&detail)),
            Some(key) => {
                let Some(choice) = ask(keyboard, key, &detail).await else { continue };
                match voting::cast(backend, id, Some(detail.view.digest.clone()), choice).await {
                    Ok(_) => return Ok(Next::Hold),
                    Err(error) => print(text::line(&text::sentence(&error))),
                }
            }
        }
    }
}

fn keys(detail: &Detail) -> String {
    let run = if detail.cannot_run.is_none() { "s approve and run, " } else { "" };
    let grant = if detail.offer.is_some() { "g approve and grant, " } else { "" };
    format!("a approve, {run}{grant}r reject, v view all, n next, q quit")
}

async fn next_change(backend: &ApprovalBackend, shown: &Detail) -> Result<Detail> {
    let version =
        |it: &Detail| (it.view.state, it.view.changed, it.view.run_ended, it.awaits_evidence);
    loop {
        tokio::time::sleep(2 * POLL).await;
        let now = backend.detail(&shown.view.id).await?;
        if version(&now) != version(shown) {
            return Ok(now);
        }
    }
}

/// No single key votes: each asks for a line, which Enter ends. `None` if the person goes back.
async fn ask(keyboard: &mut Keyboard, key: u8, detail: &Detail) -> Option<Choice> {
    let (verb, grant) = match key {
        b'r' => {
            let reason =
                keyboard.line("Reason for the agent (Enter rejects, Esc goes back): ").await?;
            return Some(Choice::Reject { reason: Some(reason) });
        }
        b'a' => ("approves", None),
        b's' if detail.cannot_run.is_none() => ("approves and runs", None),
        b'g' if detail.offer.is_some() => ("approves and grants", Some(ask_terms(keyboard).await?)),
        _ => return None,
    };
    let note = keyboard
        .line(&format!("Note for the agent, if any (Enter {verb}, Esc goes back): "))
        .await?;
    Some(Choice::Approve(Approve {
        run: key == b's',
        grant,
        note: Some(note).filter(|note| !note.is_empty()),
    }))
}

async fn ask_terms(keyboard: &mut Keyboard) -> Option<GrantTerms> {
    let lasts = keyboard.line("For how long, such as 30m: ").await?.parse::<Period>();
    let calls = keyboard.line("For how many calls: ").await?.parse();
    let terms = lasts
        .ok()
        .zip(calls.ok())
        .map(|(lasts, calls)| GrantTerms { seconds: lasts.0.as_secs(), calls });
    if terms.is_none() {
        print("That is not a duration and a number.");
    }
    terms
}
