//! `tollhouse approvals`, `freeze` and `thaw`.

use std::path::Path;
use std::process::ExitCode;

use miette::{IntoDiagnostic, Result, bail};

use super::output::{self, print};
use crate::approval::{self, Ballot, Choice, Holds, Scope, VoteError, Voter};
use crate::audit::Log;
use crate::config::Config;
use crate::state::State;
use crate::{store, text};

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List, read, approve and reject held calls
    #[command(subcommand)]
    Approvals(Approvals),
    /// Stop an actor, an agent or everything at once
    Freeze(Target),
    /// Lift a freeze
    Thaw(Target),
}

#[derive(clap::Subcommand)]
pub enum Approvals {
    /// List the pending holds, oldest first
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Show a hold with its exact call
    Show {
        id: String,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Approve a hold
    Approve { id: String },
    /// Reject a hold
    Reject {
        id: String,
        /// What the agent is told
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Target {
    /// One actor
    id: Option<String>,
    /// Every actor of this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Every agent
    #[arg(long)]
    all: bool,
}

impl Target {
    fn scope(self) -> Scope {
        let named = self.id.map(Scope::Actor).or(self.agent.map(Scope::Agent));
        named.unwrap_or(Scope::Everything)
    }
}

pub async fn run(config: &Path, command: Command) -> Result<ExitCode> {
    let config = Config::load(config)?;
    let state = State::existing(&config).await?;
    if let Command::Approvals(Approvals::List { json }) = command {
        let mut views = Vec::new();
        for hold in store::holds::pending(&state.store).await? {
            views.push(hold.view(&state).await?);
        }
        if json {
            views.iter().try_for_each(output::json)?;
        } else {
            let rows = views.into_iter().map(|view| {
                let votes = view.votes();
                [view.id, view.subject.actor, votes, view.summary.unwrap_or_default()]
            });
            output::table(["ID", "ACTOR", "VOTES", "CALL"], rows);
        }
        return Ok(ExitCode::SUCCESS);
    }
    if let Command::Approvals(Approvals::Show { id, json }) = command {
        let hold = store::holds::get(&mut *state.store.connection().await?, &id).await?;
        let detail = hold.ok_or(VoteError::NoSuchHold)?.detail(&state).await?;
        if json {
            output::json(&detail)?;
        } else {
            print(text::block(&serde_json::to_string_pretty(&detail).into_diagnostic()?));
        }
        return Ok(ExitCode::SUCCESS);
    }
    let log = Log::open(&state, &config).await?;
    let done = change(&Holds::new(&state, &log, &config), &log, command).await;
    log.seal().await?;
    done.map(|()| ExitCode::SUCCESS)
}

async fn change(holds: &Holds, log: &Log, command: Command) -> Result<()> {
    let voter = Voter::host();
    let (id, choice) = match command {
        Command::Approvals(Approvals::Approve { id }) => (id, Choice::Approve),
        Command::Approvals(Approvals::Reject { id, reason }) => (id, Choice::Reject { reason }),
        Command::Approvals(_) => return Ok(()),
        Command::Freeze(target) => {
            let scope = target.scope();
            let voided = approval::freeze(log, &scope, &voter.name).await?;
            print(format_args!("Froze {scope}. Holds voided: {voided}."));
            return Ok(());
        }
        Command::Thaw(target) => {
            let scope = target.scope();
            if !approval::thaw(log, &scope, &voter.name).await? {
                bail!("there is no freeze of {scope}");
            }
            print(format_args!("Thawed {scope}."));
            return Ok(());
        }
    };
    let hold = holds.vote(Ballot { hold: &id, digest: None, voter: &voter, choice }).await?;
    print(format_args!("{id} is {}.", hold.state.as_str()));
    Ok(())
}
