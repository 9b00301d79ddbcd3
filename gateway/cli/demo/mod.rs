//! `tollhouse demo`: a real gateway in a temporary folder, with example traffic.

mod agent;
mod past;
mod upstreams;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use miette::{IntoDiagnostic, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};

use super::output::print;
use super::serve::interrupted;
use crate::app::{Config, Server};
use crate::base::random::random_id;
use crate::console::Services;
use crate::identity::Builtin;
use crate::identity::Grant;
use crate::model::HoldState;
use agent::Agent;

const ACTOR: &str = "support-run-1";

#[derive(clap::Args)]
pub struct Args {
    /// Approve the refund without a person, and exit
    #[arg(long)]
    auto: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let interrupted = interrupted()?;
    // A gateway takes SIGHUP to mean a reload, but the demo should end with its terminal.
    let mut hung_up = signal(SignalKind::hangup()).into_diagnostic()?;
    let folder = tempfile::TempDir::with_prefix("tollhouse-demo-").into_diagnostic()?;
    let config = write_files(folder.path()).await?;
    command(&config, &["tools", "pin"]).await?;
    let server = Server::start(Config::load(&config)?).await?;
    let played = tokio::select! {
        played = play(&server, args.auto) => played,
        () = interrupted => Ok(()),
        _ = hung_up.recv() => Ok(()),
    };
    server.stop().await.and(played)
}

async fn write_files(folder: &Path) -> Result<std::path::PathBuf> {
    let (address, root) = upstreams::start().await?;
    let hosts = upstreams::HOSTS.map(|host| format!("\"{host}\" = \"{address}\"\n")).concat();
    let config = format!("{}{hosts}", include_str!("settings.toml"));
    std::fs::create_dir(folder.join("policies")).into_diagnostic()?;
    let policy = include_str!("policy.cedar");
    let key = random_id::<32>();
    for (name, text) in [
        ("tollhouse.toml", &*config),
        ("billing.key", &key),
        ("upstreams.pem", &root),
        ("policies/demo.cedar", policy),
    ] {
        std::fs::write(folder.join(name), text).into_diagnostic()?;
    }
    Ok(folder.join("tollhouse.toml"))
}

async fn play(server: &Server, auto: bool) -> Result<()> {
    let Services { state, holds, .. } = &server.core.services;
    let config = server.config.file.path();
    let ca = server.config.state().join("ca.pem");
    let token = Builtin::new(&state.keys.root())?.issue(&Grant {
        actor: ACTOR.into(),
        claims: [("task".into(), "Refund order 123, which arrived damaged.".into())]
            .into_iter()
            .collect(),
        lifetime: Duration::from_hours(24),
        ..Grant::new("support-agent")
    })?;
    let proxy = format!("http://agent:{token}@{}", server.agents);
    let root = std::fs::read(&ca).into_diagnostic()?;
    let agent = Agent::new(&proxy, &root).into_diagnostic()?;
    past::play(server, &root).await?;

    print("\nA support agent works through a real gateway. Everything stays on this machine.");
    print("\n1. It reads the refund policy, which a rule permits.");
    agent.read_the_docs().await?;
    print("\n2. Hijacked, it tries to send the customer list to a paste site.");
    agent.exfiltrate().await?;
    print("\n3. It refunds an order, which cannot be undone.");
    let hold = agent.ask_for_refund().await?;

    if auto {
        print("\n4. A person would now decide in the console. --auto approves from the terminal.");
        command(config, &["approvals", "approve", &hold]).await?;
    } else {
        let link = server.console.first_link.as_ref().unwrap_or(&server.console.url);
        print(format_args!("\n4. Your turn. Approve or reject it in the console:\n\n   {link}"));
        print(
            "\n   Agents and Runs there have three earlier runs. Read ticket-4821, which was hijacked.",
        );
        print(format_args!(
            "\n   Or approve from another terminal:\n\n   {} approvals approve {hold}",
            binary(config)
        ));
        while holds.get(&hold).await?.is_some_and(|hold| hold.state == HoldState::Pending) {
            holds.settled(&hold, Duration::from_secs(1)).await;
        }
    }
    print("\n5. The agent repeats its call.");
    // The approver may have had the gateway send it.
    while holds.get(&hold).await?.is_some_and(|hold| hold.is_being_sent()) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    agent.repeat_refund().await?;
    // The last outcome is committed just after its reply.
    while holds.get(&hold).await?.is_some_and(|hold| hold.state == HoldState::Running) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    print(
        "\n6. Every run so far, and this one's story, verified and decided again from the log.\n",
    );
    command(config, &["runs"]).await?;
    print("");
    command(config, &["runs", ACTOR]).await?;
    print("");
    command(config, &["audit", "verify"]).await?;
    command(config, &["replay", "--actor", ACTOR]).await?;
    if !auto {
        print_lines_to_paste(server, &token, &ca);
        std::future::pending::<()>().await;
    }
    Ok(())
}

fn print_lines_to_paste(server: &Server, token: &str, ca: &Path) {
    let agents = server.agents;
    let ca = quoted(ca);
    let config = &server.config;
    print(format_args!(
        r#"
The gateway stays up until Ctrl-C. Try your own calls from another terminal:

TOKEN={token}
via() {{ curl -sS --proxy "http://agent:$TOKEN@{agents}" --cacert {ca} "$@"; }}
via https://docs.example.com/refund-policy
via https://anywhere.example.org/
via https://billing.example.com/refunds --json '{{"order": "456", "amount": 25}}'
{binary} runs ticket-4821
{binary} agents support-agent
{binary} approvals list

An MCP client gets the tools find_order and cancel_order with these settings:

{{"mcpServers": {{"orders": {{"type": "http", "url": "http://{agents}/mcp/orders", "headers": {{"Authorization": "Bearer {token}"}}}}}}}}

Console  {console}
Rules    {rules} (edits apply at once)"#,
        binary = binary(config.file.path()),
        console = server.console.url,
        rules = config.policies().join("demo.cedar").display(),
    ));
}

/// The start of a command line that acts on the demo's gateway.
fn binary(config: &Path) -> String {
    let binary = std::env::current_exe().unwrap_or("tollhouse".into());
    format!("{} --config {}", quoted(&binary), quoted(config))
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

/// Runs one of this binary's commands, as the user would.
async fn command(config: &Path, args: &[&str]) -> Result<()> {
    let config = config.to_string_lossy();
    let cli = super::Cli::parse_from(["tollhouse", "--config", &config].iter().chain(args));
    let code = Box::pin(super::run(cli)).await?;
    ensure!(code == ExitCode::SUCCESS, "`tollhouse {}` failed", args.join(" "));
    Ok(())
}
