//! Wires a whole gateway together, and stops it in order.

use std::net::SocketAddr;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, WrapErr, miette};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::{Config, probes};
use crate::approval::Holds;
use crate::audit::sinks::CheckpointSinks;
use crate::audit::{Log, Reader, rollback, snapshots};
use crate::base::shutdown::Shutdown;
use crate::console::{self, Console, Services};
use crate::doors::http::HttpDoor;
use crate::doors::listener::{Attachments, Ca, Listener};
use crate::doors::mcp::McpDoor;
use crate::freeze::Freezes;

use crate::doors::unattended::Worker;
use crate::identity::Identity;
use crate::keys::State;
use crate::model::Door;
use crate::model::memory::MemoryBudget;
use crate::pipeline::Credential;
use crate::pipeline::{Gateway, LiveRules, Parts, Recording};
use crate::sandbox::handover::Sockets;
use crate::secrets::Secrets;
use crate::telemetry::Telemetry;
use crate::upstream::mcp;

/// A gateway with its console.
pub struct Server {
    pub config: Config,
    pub core: Core,
    pub agents: SocketAddr,
    pub console: Console,
    pub runs: Attachments,
}

/// The pipeline and the doors in front of it.
pub struct Core {
    pub services: Services,
    gateway: Arc<Gateway>,
    telemetry: Arc<Telemetry>,
    listener: Arc<Listener>,
    mcp: Arc<mcp::Runtime>,
}

impl Server {
    pub fn is_contained(&self) -> bool {
        self.core.gateway.rules().is_contained()
    }

    pub async fn start(config: Config) -> Result<Self> {
        let (for_agents, agents) = bind("listen.agents", config.listen.agents).await?;
        let (for_people, people) = bind("listen.console", config.listen.console).await?;
        let core = Core::start(&config, &[agents, people], None).await?;
        let opened = async {
            let probes = probes::routes(&core.gateway, &core.telemetry, &core.services);
            let services = core.services.clone();
            let shutdown = core.gateway.shutdown();
            let console =
                console::start(for_people, &config.console(), services, probes, shutdown).await?;
            let runs = core.listener.accept_runs(&config.sandbox()).into_diagnostic();
            let runs = runs.wrap_err("cannot make a socket in the state folder")?;
            core.serve(for_agents)?;
            Ok((console, runs))
        };
        match opened.await {
            Ok((console, runs)) => Ok(Self { config, core, agents, console, runs }),
            Err(error) => core.stop().await.and(Err(error)),
        }
    }

    pub async fn stop(self) -> Result<()> {
        self.core.stop().await
    }
}

impl Core {
    /// `own` lists the gateway's listeners. With a `recording`, no call is forwarded.
    pub async fn start(
        config: &Config,
        own: &[SocketAddr],
        recording: Option<Arc<dyn Recording>>,
    ) -> Result<Self> {
        // Mistakes in files are reported before anything is created.
        let secrets = match recording {
            Some(_) => Secrets::without_credentials(&config.network())?,
            None => config.secrets()?,
        };
        let issuers = config.issuers()?;
        let telemetry = Telemetry::start()?;
        let state = State::create(&config.store()).await?;
        if config.needs_assertions() {
            secrets.assert_with(config.assertions(&state).await?);
        }
        let log = Log::open(&state, &config.audit, &config.limits);
        let shutdown = Shutdown::default();
        let started = async {
            let services = start_services(config, &log, &shutdown).await?;
            let parts = Parts {
                limits: config.limits.clone(),
                approval: config.approval.clone(),
                identity: Identity::new(state.keys.clone(), issuers, config.agent_groups()),
                rules: services.rules.clone(),
                holds: services.holds.clone(),
                freezes: services.freezes.clone(),
                secrets,
                log: log.clone(),
                memory: MemoryBudget::new(&config.limits),
                telemetry,
                shutdown: shutdown.clone(),
                recording,
            };
            Self::open_doors(config, own, services, parts).await
        };
        let started = started.await;
        if started.is_err() {
            shutdown.end_loops(config.limits.commit.0).await;
            log.seal().await?;
        }
        started
    }

    async fn open_doors(
        config: &Config,
        own: &[SocketAddr],
        mut services: Services,
        parts: Parts,
    ) -> Result<Self> {
        let network = config.network();
        let telemetry = parts.telemetry.clone();
        let upstreams = config.upstreams(parts.secrets.clone(), own)?;
        let (confined, sandboxes) = mpsc::channel(1);
        let mcp = mcp::Runtime::new(
            upstreams.clone(),
            config.sandbox(),
            parts.memory.clone(),
            mcp::Storage::new(config.store(), Some(services.state.clone())),
            Some(confined),
        );
        let gateway = Gateway::start(parts).await?;
        let mcp_door =
            McpDoor::new(gateway.clone(), &mcp, &config.mcp, &services.state.keys, &network)?;
        services.sign_ins = mcp_door.personal_sign_ins();
        let http_door = HttpDoor::new(gateway.clone(), upstreams);
        let ca = Ca::open(&network, &services.state).await?;
        if !gateway.is_playback() {
            Worker::start(gateway.clone(), http_door.clone(), mcp_door.clone());
        }
        let listener =
            Listener::new(gateway.clone(), network, config.route.clone(), ca, http_door, mcp_door);
        listener.accept_servers(sandboxes);
        Ok(Self { services, gateway, telemetry, listener, mcp })
    }

    /// Starts taking agents' connections.
    pub fn serve(&self, socket: TcpListener) -> Result<()> {
        self.listener.start(socket)
    }

    /// Serves a sandbox as the token's actor, until this is dropped.
    pub async fn serve_sandbox(&self, token: &str, sockets: Sockets) -> std::io::Result<()> {
        let actor = self.gateway.identify(Door::Proxy, Credential::Token(token)).await;
        let actor = actor.map_err(std::io::Error::other)?.in_run(Arc::default());
        self.listener.clone().serve_sandbox(sockets, actor).await
    }

    /// Takes no more calls, ends those that are open, and seals the log.
    pub async fn stop(self) -> Result<()> {
        self.gateway.end_calls().await;
        self.mcp.stop().await;
        Ok(self.gateway.seal().await?)
    }
}

async fn start_services(config: &Config, log: &Log, shutdown: &Shutdown) -> Result<Services> {
    let state = log.state();
    let files = config.rule_files()?;
    let sinks = CheckpointSinks::new(&config.audit, &config.network())?;
    let rules = LiveRules::start(files, config.rule_source(), log, shutdown).await?;
    let exported = sinks.last_commits(&mut Reader::open(state).await?).await?;
    rollback::compare_with_exported(log, exported).await?;
    snapshots::encrypt_clear(log).await?;
    log.maintain(&config.audit, sinks, shutdown);
    Ok(Services {
        state: state.clone(),
        log: log.clone(),
        holds: Holds::new(state, log, &config.approval, &config.limits),
        freezes: Freezes::watch(&state.store, config.limits.commit.0, shutdown).await?,
        rules,
        sign_ins: Vec::new(),
    })
}

async fn bind(key: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        miette!(
            help = format!("Stop what is using it, or change `{key}` in the config."),
            "cannot listen on {address}: {error}"
        )
    })?;
    let bound = listener.local_addr().into_diagnostic()?;
    Ok((listener, bound))
}
