//! `tollhouse stdio`.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, bail, miette};
use url::Url;

use super::bridge::Bridge;
use crate::app::Config;
use crate::base::config::Name;
use crate::cli::token::Tokens;
use crate::identity::Grant;
use crate::net::mcp::protocol::merged_path;

#[derive(clap::Args)]
pub struct Args {
    /// One server's name in the gateway's config [default: every server]
    name: Option<String>,
    /// Offer tools that search for and call the others, in place of them all
    #[arg(long, conflicts_with = "name")]
    search: bool,
    /// The gateway's address [default: listen.agents in the config]
    #[arg(long, env = "TOLLHOUSE_URL")]
    url: Option<Url>,
    /// Issue tokens for this agent with the gateway's keys, on the gateway's host
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The running instance, which keys its holds and its log [default: a new one]
    #[arg(long, value_name = "ID", requires = "agent")]
    actor: Option<String>,
    /// A group that the agent is in (repeatable)
    #[arg(long = "group", value_name = "NAME", requires = "agent")]
    groups: Vec<String>,
    /// Read the token from this file before each request [default: $TOLLHOUSE_TOKEN]
    #[arg(long, value_name = "FILE", conflicts_with = "agent")]
    token_file: Option<PathBuf>,
}

pub async fn run(config: &Path, args: Args) -> Result<()> {
    let path = match args.name {
        Some(name) => format!("/mcp/{}", Name::try_from(name).map_err(|error| miette!("{error}"))?),
        None => merged_path(args.search).into(),
    };
    let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    let (base, http) = match args.url {
        Some(url) => (url.to_string(), http),
        None => (local_address(&Config::load(config)?)?, http.no_proxy()),
    };
    let url = format!("{}{path}", base.trim_end_matches('/')).parse().into_diagnostic()?;
    let token: Box<dyn Fn() -> Result<String> + Send + Sync> = match (args.agent, args.token_file) {
        (Some(agent), _) => {
            let issuer = Tokens::new(&Config::load(config)?).await?;
            let new = Grant::new(&agent);
            let grant =
                Grant { actor: args.actor.unwrap_or(new.actor), groups: args.groups, ..new };
            Box::new(move || issuer.issue(&grant))
        }
        (None, Some(file)) => Box::new(move || match std::fs::read_to_string(&file) {
            Ok(token) => Ok(token.trim_start_matches('\u{feff}').trim().to_owned()),
            Err(error) => bail!("cannot read {}: {error}", file.display()),
        }),
        (None, None) => {
            let token = std::env::var("TOLLHOUSE_TOKEN").map_err(|_| {
                let help = "Give --agent NAME or --token-file FILE, or set TOLLHOUSE_TOKEN.";
                miette!(help = help, "there is no token to present to the gateway")
            })?;
            Box::new(move || Ok(token.trim().to_owned()))
        }
    };
    token()?;
    Bridge::new(http.build().into_diagnostic()?, url, token).run().await
}

fn local_address(config: &Config) -> Result<String> {
    if config.egress.listens_with_tls() {
        bail!(
            help = "Give --url with the name in its certificate.",
            "the gateway listens with TLS"
        );
    }
    let mut address = config.listen.agents;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(format!("http://{address}"))
}
