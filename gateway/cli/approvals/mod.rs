//! `tollhouse approvals`, `freeze`, `thaw` and `users`.

mod backend;
pub mod remote;
mod report;
mod users;
mod voting;
mod watch;

use std::path::Path;
use std::process::ExitCode;

use miette::Result;

use super::output::{self, print};
use crate::accounts::People;
use crate::app::Config;
use crate::approval::{Approve, Choice};
use crate::base::config::Period;
use crate::base::text;
use crate::cli::output::OutputFormat;
use crate::cli::own_log::with_log;
use crate::freeze;
use crate::freeze::Frozen;
use crate::keys::State;
use crate::model::{GrantTerms, Scope};
use crate::store;
use backend::ApprovalBackend;
use remote::Address;
use users::Users;

/// Top-level commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List, read, approve and reject held calls
    Approvals {
        #[command(flatten)]
        address: Address,
        #[command(subcommand)]
        command: Option<Approvals>,
    },
    /// Refuse every call of an actor, an agent or everything, at once
    Freeze(FreezeArgs),
    /// Lift a freeze
    Thaw(FreezeArgs),
    /// List the freezes in force
    Freezes {
        #[command(flatten)]
        address: Address,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Manage the console's accounts
    #[command(subcommand)]
    Users(Users),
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
    /// Show holds as they come, and vote on them by key
    Watch,
    /// Approve a hold
    Approve {
        #[command(flatten)]
        vote: Vote,
        /// Have the gateway send the call itself, once it has all its votes
        #[arg(long)]
        run: bool,
        /// Also let like calls through for this long, if the rule allows grants
        #[arg(long = "for", value_name = "DURATION", requires = "calls")]
        lasts: Option<Period>,
        /// How many like calls
        #[arg(long, value_name = "COUNT", requires = "lasts")]
        calls: Option<u32>,
        /// What the agent is told
        #[arg(long)]
        note: Option<String>,
    },
    /// Reject a hold
    Reject {
        #[command(flatten)]
        vote: Vote,
        /// What the agent is told
        #[arg(long)]
        reason: Option<String>,
    },
    /// Print the reply to a hold's call. That is recorded
    Reply { id: String },
    /// List the grants in force
    Grants {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// End a grant
    Revoke { id: String },
}

#[derive(clap::Args)]
pub struct Vote {
    id: String,
    /// Vote only if the hold has this digest, as `show` printed it
    #[arg(long)]
    digest: Option<String>,
}

#[derive(clap::Args)]
pub struct FreezeArgs {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    address: Address,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Target {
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
    fn scope(self) -> Result<Scope> {
        let named = self.id.map(Scope::Actor).or(self.agent.map(Scope::Agent));
        Ok(freeze::checked(named.unwrap_or(Scope::Everything))?)
    }
}

pub async fn run(config: &Path, command: Command) -> Result<ExitCode> {
    match command {
        Command::Approvals { address, command } => {
            let command = command.unwrap_or(Approvals::List { json: false });
            return approvals(&ApprovalBackend::open(config, address).await?, command).await;
        }
        Command::Freeze(FreezeArgs { target, address }) => {
            let scope = target.scope()?;
            let Frozen { voided, unseen } =
                ApprovalBackend::open(config, address).await?.freeze(&scope).await?;
            print(format_args!("Froze {scope}. Holds voided: {voided}."));
            if unseen {
                print(
                    "No call is known under that exact name. Check it; for an agent, use --agent.",
                );
            }
        }
        Command::Thaw(FreezeArgs { target, address }) => {
            let scope = target.scope()?;
            ApprovalBackend::open(config, address).await?.thaw(&scope).await?;
            print(format_args!("Thawed {scope}."));
        }
        Command::Freezes { address, json } => {
            report::freezes(
                &ApprovalBackend::open(config, address).await?.freezes().await?,
                OutputFormat::from_flag(json),
            )?;
        }
        Command::Users(command) => users(&Config::load(config)?, command).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn approvals(backend: &ApprovalBackend, command: Approvals) -> Result<ExitCode> {
    match command {
        Approvals::List { json } => {
            report::queue(&backend.pending().await?, OutputFormat::from_flag(json))?;
            if !json {
                report::unsent(&backend.unsent().await?);
            }
        }
        Approvals::Show { id, json: true } => output::json(&backend.detail(&id).await?)?,
        Approvals::Show { id, json: false } => print(report::whole(&backend.detail(&id).await?)),
        Approvals::Watch => watch::run(backend).await?,
        Approvals::Approve { vote, run, lasts, calls, note } => {
            let grant = lasts
                .zip(calls)
                .map(|(lasts, calls)| GrantTerms { seconds: lasts.0.as_secs(), calls });
            let choice = Choice::Approve(Approve { run, grant, note });
            return voting::cast(backend, &vote.id, vote.digest, choice).await;
        }
        Approvals::Reject { vote, reason } => {
            return voting::cast(backend, &vote.id, vote.digest, Choice::Reject { reason }).await;
        }
        Approvals::Reply { id } => print(text::block(&backend.reply(&id).await?)),
        Approvals::Grants { json } => {
            report::grants(&backend.grants().await?, OutputFormat::from_flag(json))?
        }
        Approvals::Revoke { id } => print(backend.revoke(&id).await?.revoked()),
    }
    Ok(ExitCode::SUCCESS)
}

async fn users(config: &Config, command: Users) -> Result<()> {
    let state = State::current(&config.store()).await?;
    if let Users::List { json } = command {
        return users::list(
            &store::people::all(&mut *state.store.connection().await?).await?,
            OutputFormat::from_flag(json),
        );
    }
    with_log(config, &state, async |log| {
        users::run(config, &People::new(&state, log), command).await
    })
    .await
}
