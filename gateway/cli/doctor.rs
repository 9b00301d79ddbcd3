//! `tollhouse doctor`: tries what `serve` depends on, and names a remedy for each fault.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, bail, ensure, miette};
use rustls::server::NoClientAuth;
use serde::Serialize;

use super::output::{self, print};
use crate::app::Config;
use crate::audit::sinks::CheckpointSinks;
use crate::base::config::is_unset_variable;
use crate::base::text;
use crate::doors::listener;
use crate::keys::State;
use crate::pipeline::Operator;
use crate::policy::{Rules, containment};
use crate::sandbox;
use crate::sandbox::attach::Attachment;
use crate::store::Schema;
use crate::store::{self, Dialect, Store};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    operator: Operator,
}

#[derive(Serialize)]
struct Finding<'a> {
    id: &'a str,
    ok: bool,
    detail: String,
    remedy: Option<String>,
}

struct Report {
    json: bool,
    healthy: bool,
    /// It has the variables that this terminal may lack.
    is_gateway_running: bool,
}

pub async fn run(file: &Path, args: Args) -> Result<ExitCode> {
    let mut report = Report { json: args.json, healthy: true, is_gateway_running: false };
    match Config::load(file) {
        Ok(config) => examine(&args.operator, &config, &mut report).await?,
        Err(error) => report.add("config", "Correct the file.", Err(error))?,
    }
    Ok(if report.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn examine(operator: &Operator, config: &Config, report: &mut Report) -> Result<()> {
    report.is_gateway_running = Attachment::connect(&config.sandbox()).is_ok();
    report.add("config", "", Ok(config.file.path().display().to_string()))?;
    let rules = config.snapshot(&config.policies()).and_then(Rules::load);
    let rules = report.keep("policies", "Correct the file.", rules, "they load")?;
    if rules.as_ref().is_some_and(|rules| !rules.is_contained()) {
        report.warn("containment", containment::LACKING, containment::REMEDY)?;
    }
    report.add(
        "keys and store",
        "Check `state` and `database`, and that the database runs.",
        state(config).await,
    )?;
    report.add("listeners", "", listeners(config))?;
    let egress = config.secrets().and_then(|secrets| config.upstreams(secrets, &[]));
    let egress = egress.and_then(|_| listener::acceptor(&config.network(), Arc::new(NoClientAuth)));
    report.keep("credentials and egress", "Correct the entry.", egress, "they load")?;
    report.keep(
        "console and notifications",
        "Correct the entry.",
        config.console().check(config.listen.console),
        "they load",
    )?;
    report.keep(
        "checkpoint export",
        "Correct the entry.",
        CheckpointSinks::new(&config.audit, &config.network()),
        "its settings load",
    )?;
    match config.issuers() {
        Err(error) => report.add("issuers", "Correct the entry.", Err(error))?,
        Ok(issuers) => {
            for issuer in issuers {
                let remedy = "Check its URL, and that `egress.ca` has the root of its certificate.";
                let probed = issuer.probe().await.map(|()| "its keys can be fetched".into());
                report.add(&format!("issuer {}", issuer.url()), remedy, probed)?;
            }
        }
    }
    for name in config.mcp.keys() {
        let checked = server(operator, config, name.as_str(), rules.as_ref()).await;
        report.add(
            &format!("server {name}"),
            "Unless that says what to do, check its `url` or `command`, and its `sandbox`.",
            checked,
        )?;
    }
    let needed = !config.agent.is_empty()
        || config.mcp.values().any(|server| {
            server.get_ref().command().is_some() && server.get_ref().grants().is_some()
        });
    let probed = match sandbox::probe().await {
        Ok(()) => Ok("bubblewrap can make one".into()),
        Err(error) if !needed => Ok(format!("only `tollhouse run` would need one ({error})")),
        Err(error) => Err(error),
    };
    report.add("sandbox", "", probed)
}

async fn state(config: &Config) -> Result<String> {
    let folder = config.state();
    // Opening the embedded store would create it.
    let database = match config.store().is_embedded() {
        true => None,
        false => Some(Store::open(&config.store()).await?),
    };
    if let Some(store) = &database
        && store.schema().await? == Schema::Missing
    {
        return Ok("the first `tollhouse serve` will make the store".into());
    }
    let Ok(metadata) = folder.metadata() else {
        if let Some(store) = &database {
            ensure!(
                store::keys::is_empty(store).await?,
                help = "Copy root.key from another replica's state folder.",
                "the database is in use, but {} has no root secret",
                folder.display()
            );
        }
        return Ok("the first `tollhouse serve` will make them".into());
    };
    let State { store, .. } = State::existing(&config.store()).await?;
    let root = folder.join(crate::keys::ROOT_FILE).metadata().into_diagnostic()?;
    let open_to_all = |metadata: &std::fs::Metadata| metadata.permissions().mode() & 0o005 != 0;
    ensure!(
        !(open_to_all(&metadata) && open_to_all(&root)),
        help = format!("chmod 700 {}", folder.display()),
        "every user of this machine can read the root secret"
    );
    store::within(config.limits.commit.0, store::keys::try_writing(&store)).await?;
    if store.dialect() == Dialect::Postgres {
        return Ok("the root secret fits, and PostgreSQL takes writes".into());
    }
    let least = config.limits.free_disk;
    ensure!(
        !crate::base::files::has_less_free(&folder, least).into_diagnostic()?,
        help = "Free some space, or set a retention period under [audit].",
        "the store's disk has less than {least} free (limits.free_disk), so calls are refused"
    );
    Ok("the root secret fits, and SQLite takes writes".into())
}

fn listeners(config: &Config) -> Result<String> {
    if Attachment::connect(&config.sandbox()).is_ok() {
        return Ok(format!("a gateway is running at {}", config.listen.agents));
    }
    for (key, address) in [("agents", config.listen.agents), ("console", config.listen.console)] {
        std::net::TcpListener::bind(address).map_err(|error| {
            let help = format!("Stop what is using it, or change `listen.{key}`.");
            miette!(help = help, "cannot listen on {address}: {error}")
        })?;
    }
    Ok("both addresses are free".into())
}

async fn server(
    operator: &Operator,
    config: &Config,
    name: &str,
    rules: Option<&Rules>,
) -> Result<String> {
    let live = config.survey(operator, name).await?;
    let Some(rules) = rules else { return Ok("it answers".into()) };
    let pin = |tool: &str| rules.pins(name)?.tools.get(tool);
    let hidden = live.tools.iter().filter(|(tool, definition)| {
        !pin(tool).is_some_and(|pin| live.agrees(definition, &pin.definition))
    });
    let hidden: Vec<_> = hidden.map(|(tool, _)| tool.as_str()).collect();
    if !hidden.is_empty() {
        let help = format!(
            "Review them with `tollhouse tools list {name}`, then `tollhouse tools pin {name}`."
        );
        bail!(
            help = help,
            "these tools are unpinned or changed, and so hidden: {}",
            hidden.join(", ")
        );
    }
    Ok(format!("it answers, and its {} tools match their pins", live.tools.len()))
}

impl Report {
    /// Reports on loading something that later checks need.
    fn keep<T>(
        &mut self,
        id: &str,
        remedy: &str,
        loaded: Result<T>,
        fine: &str,
    ) -> Result<Option<T>> {
        let mut kept = None;
        self.add(id, remedy, loaded.map(|value| kept = Some(value)).map(|()| fine.into()))?;
        Ok(kept)
    }

    /// For what works as it is set up, and may not be meant.
    fn warn(&self, id: &str, detail: &str, remedy: &str) -> Result<()> {
        if self.json {
            return output::json(&Finding {
                id,
                ok: true,
                detail: detail.into(),
                remedy: Some(remedy.into()),
            });
        }
        print(format_args!("WARN  {id}: {detail}\n      {remedy}"));
        Ok(())
    }

    /// `remedy` serves if the error has none of its own.
    fn add(&mut self, id: &str, remedy: &str, checked: Result<String>) -> Result<()> {
        let checked = checked.or_else(|error| {
            if !self.is_gateway_running || !is_unset_variable(&error) {
                return Err(error);
            }
            Ok(format!("not checked, since the gateway that runs has other variables ({error})"))
        });
        self.healthy &= checked.is_ok();
        let finding = match &checked {
            Ok(detail) => Finding { id, ok: true, detail: detail.clone(), remedy: None },
            Err(error) => {
                let remedy = error.help().map_or(remedy.into(), |help| help.to_string());
                Finding { id, ok: false, detail: format!("{error:#}"), remedy: Some(remedy) }
            }
        };
        if self.json {
            return output::json(&finding);
        }
        let mark = if finding.ok { "ok  " } else { "FAIL" };
        print(format_args!("{mark}  {id}: {}", text::line(&finding.detail)));
        match (checked, finding.remedy) {
            (Err(error), _) if error.labels().is_some() => print(format_args!("{error:?}")),
            (_, Some(remedy)) => print(format_args!("      {remedy}")),
            _ => {}
        }
        Ok(())
    }
}
