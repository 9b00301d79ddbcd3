//! `tollhouse.toml`. Each module declares its own section, and this hands each one its part.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use miette::{Report, Result};
use serde::Deserialize;
use toml::Spanned;

use crate::base::config::{ConfigFile, FilePath, Name, Template};
use crate::base::limits::Limits;
use crate::keys::State;
use crate::model::memory::MemoryBudget;
use crate::pipeline::{Operator, RuleFiles, RuleSource};
use crate::policy::reach::Resource;
use crate::present::agents::{CredentialUse, Inventory};
use crate::secrets::{self, Secrets};
use crate::upstream::Upstreams;
use crate::upstream::mcp::{self, ServerConfig, ServerConfigs, Survey};
use crate::{approval, audit, console, identity, net, policy, sandbox, store, workspace};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    state: Option<FilePath>,
    policies: Option<FilePath>,
    ceiling: Option<FilePath>,
    database: Option<Spanned<Template>>,
    pub listen: Listen,
    pub issuer: Vec<Spanned<identity::IssuerConfig>>,
    pub approval: approval::Config,
    pub audit: audit::Config,
    pub console: console::Config,
    pub egress: net::Config,
    pub effect: Vec<Spanned<policy::EffectEntry>>,
    pub pack: policy::packs::PackSettings,
    pub route: BTreeMap<Name, net::RouteConfig>,
    pub mcp: ServerConfigs,
    pub credential: Vec<Spanned<secrets::CredentialConfig>>,
    pub agent: BTreeMap<String, sandbox::AgentConfig>,
    pub limits: Limits,
    #[serde(skip)]
    pub file: Arc<ConfigFile>,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    pub agents: SocketAddr,
    pub console: SocketAddr,
}

impl Config {
    pub fn load(file: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(file).map_err(|error| {
            miette::miette!(
                help = "Write one with `tollhouse init`, or name yours with --config. `tollhouse run claude` makes its own.",
                "cannot read {}: {error}",
                file.display()
            )
        })?;
        let file = std::path::absolute(file).map_err(Report::from_err)?;
        workspace::trust::check(&file, &text)?;
        Self::parse(file, text)
    }

    pub fn parse(file: PathBuf, text: String) -> Result<Self> {
        let (sections, file) = ConfigFile::parse(file, text)?;
        Ok(Self { file: Arc::new(file), ..sections })
    }

    pub fn state(&self) -> PathBuf {
        let default = self.file.folder().join(".tollhouse");
        self.state.as_ref().map_or(default, |path| self.file.resolve(path))
    }

    pub fn policies(&self) -> PathBuf {
        let default = self.file.folder().join("policies");
        self.policies.as_ref().map_or(default, |path| self.file.resolve(path))
    }

    /// The folder of rules that those in force must be proved to stay within.
    pub fn ceiling(&self) -> Option<PathBuf> {
        self.ceiling.as_ref().map(|path| self.file.resolve(path))
    }

    pub fn store(&self) -> store::Settings {
        store::Settings {
            file: self.file.clone(),
            folder: self.state(),
            database: self.database.clone(),
            timeout: self.limits.commit.0,
        }
    }

    pub fn network(&self) -> Arc<net::Settings> {
        Arc::new(net::Settings {
            file: self.file.clone(),
            egress: self.egress.clone(),
            limits: self.limits.clone(),
        })
    }

    /// The `[[effect]]` entries, once they are checked.
    pub fn effects(&self) -> Result<Vec<policy::EffectEntry>> {
        policy::check_effects(&self.effect, &self.file)?;
        Ok(self.effect.iter().map(|entry| entry.get_ref().clone()).collect())
    }

    /// The rules in `folder`, with this config's effects and limits.
    pub fn snapshot(&self, folder: &Path) -> Result<policy::Snapshot> {
        policy::Snapshot::read(folder, self.policy_settings()?, &self.pack)
    }

    pub fn policy_settings(&self) -> Result<policy::Settings> {
        let with_credentials =
            self.credential.iter().map(|entry| entry.get_ref().host().to_string());
        let private_hosts =
            with_credentials.chain(self.egress.reach.iter().filter_map(|it| it.name())).collect();
        Ok(policy::Settings {
            private_hosts,
            ..policy::Settings::new(self.effects()?, &self.limits)
        })
    }

    pub fn rule_files(&self) -> Result<RuleFiles> {
        let policies = self.policies();
        let ceiling = self.ceiling().map(|folder| {
            let [own, outer] = [&folder, &policies].map(|it| it.canonicalize().ok());
            miette::ensure!(
                !own.zip(outer).is_some_and(|(own, outer)| own.starts_with(outer)),
                help = "Move it to a place that those who edit the rules cannot write.",
                "the ceiling {} lies in the policies folder",
                folder.display()
            );
            self.snapshot(&folder)
        });
        Ok(RuleFiles { ceiling: ceiling.transpose()?, rules: self.snapshot(&policies)? })
    }

    /// Of the config itself, only `[[effect]]` and `[pack]` take effect without a restart.
    pub fn rule_source(&self) -> RuleSource {
        let (file, folder, ceiling) = (self.file.clone(), self.policies(), self.ceiling());
        Arc::new(move |in_force| {
            let config = Self::load(file.path())?;
            let mut settings = in_force.settings.clone();
            if !config.effect.iter().map(Spanned::get_ref).eq(&settings.effects) {
                settings.effects = config.effects()?;
            }
            let read =
                |folder: &Path| policy::Snapshot::read(folder, settings.clone(), &config.pack);
            Ok(RuleFiles {
                rules: read(&folder)?,
                ceiling: ceiling.as_deref().map(read).transpose()?,
            })
        })
    }

    pub fn console(&self) -> console::Settings<'_> {
        console::Settings {
            console: &self.console,
            approval: &self.approval,
            network: self.network(),
            inventory: Arc::new(self.inventory()),
        }
    }

    pub fn issuers(&self) -> Result<Vec<identity::Issuer>> {
        identity::issuers(&self.issuer, &self.network())
    }

    pub fn agent_groups(&self) -> identity::AgentGroups {
        let groups = self.agent.iter().map(|(name, agent)| (name.clone(), agent.groups.clone()));
        identity::AgentGroups(groups.collect())
    }

    /// Which agents it names, and which credentials go where.
    pub fn inventory(&self) -> Inventory {
        let mut credentials = Vec::new();
        for entry in self.credential.iter().map(Spanned::get_ref) {
            let is_behind = |it: &ServerConfig| {
                it.url().and_then(|url| url.host_str()) == Some(entry.host().as_str())
            };
            let servers = self.mcp.iter().filter(|(_, server)| is_behind(server.get_ref()));
            let servers = servers.map(|(name, _)| Resource::Server(name.as_str().into()));
            let place = if entry.covers_domain() { Resource::Domain } else { Resource::Host };
            credentials.extend(servers.chain([place(entry.host().to_string())]).map(|place| {
                CredentialUse {
                    place,
                    agents: entry.agents.clone(),
                    description: entry.describe(),
                    host: Some(entry.host().to_string()),
                }
            }));
        }
        for (name, server) in &self.mcp {
            credentials.extend(server.get_ref().describe_credentials().into_iter().map(
                |description| CredentialUse {
                    place: Resource::Server(name.as_str().into()),
                    agents: None,
                    description,
                    host: None,
                },
            ));
        }
        Inventory { groups: self.agent_groups().0, credentials }
    }

    pub fn secrets(&self) -> Result<Arc<Secrets>> {
        let servers = || self.mcp.values().map(Spanned::get_ref);
        let routes = self.route.values().map(net::RouteConfig::url);
        Secrets::load(&secrets::Settings {
            credentials: &self.credential,
            endpoints: routes.chain(servers().filter_map(ServerConfig::url)).collect(),
            of_servers: servers().flat_map(|server| server.secrets(&self.file)).collect(),
            server_keys: self
                .mcp
                .iter()
                .flat_map(|(name, it)| it.get_ref().keys(name.as_str()))
                .collect(),
            network: &self.network(),
        })
    }

    pub fn needs_assertions(&self) -> bool {
        self.credential.iter().any(|entry| entry.get_ref().needs_assertion())
    }

    /// Their issuer is the console, which serves the public key.
    pub async fn assertions(&self, state: &State) -> Result<secrets::Assertions> {
        secrets::Assertions::open(
            state,
            self.console.url(self.listen.console).trim_end_matches('/').into(),
        )
        .await
    }

    /// `own` lists the gateway's listeners, which are never dialled.
    pub fn upstreams(&self, secrets: Arc<Secrets>, own: &[SocketAddr]) -> Result<Arc<Upstreams>> {
        Upstreams::new(self.network(), &self.mcp, secrets, own)
    }

    /// One MCP server, for a command that reaches it with no gateway running.
    pub async fn server(&self, name: &str) -> Result<Arc<mcp::Server>> {
        let Some(entry) = self.mcp.get(name) else {
            let known = Vec::from_iter(self.mcp.keys().map(Name::as_str)).join(", ");
            let help = format!("Add an [mcp.{name}] section. The config has: {known}.");
            miette::bail!(help = help, "there is no MCP server named {name:?}");
        };
        let secrets = self.secrets()?;
        if self.needs_assertions() {
            secrets
                .assert_with(self.assertions(&State::current_or_new(&self.store()).await?).await?);
        }
        let upstreams = self.upstreams(secrets, &[self.listen.agents, self.listen.console])?;
        let (memory, storage) =
            (MemoryBudget::new(&self.limits), mcp::Storage::new(self.store(), None));
        mcp::Server::new(
            &mcp::Runtime::new(upstreams, self.sandbox(), memory, storage, None),
            name,
            entry,
        )
    }

    pub async fn survey(&self, operator: &Operator, server: &str) -> Result<Survey> {
        Survey::take(operator, &self.server(server).await?).await
    }

    pub fn sandbox(&self) -> sandbox::Settings {
        let issuers = self.issuer.iter().flat_map(|issuer| issuer.get_ref().files(&self.file));
        let secrets = self.credential.iter().flat_map(|entry| entry.get_ref().files(&self.file));
        let secrets =
            secrets.chain(self.mcp.values().flat_map(|it| it.get_ref().secret_files(&self.file)));
        let servers =
            self.mcp.iter().map(|(name, it)| it.get_ref().program(name.as_str(), &self.file));
        let mounts = self.agent.values().flat_map(|agent| agent.read.iter().chain(&agent.write));
        sandbox::Settings {
            file: self.file.clone(),
            state: self.state(),
            policies: self.policies(),
            named_files: self.file.named_paths().chain(issuers).collect(),
            secret_files: secrets.collect(),
            servers: servers.collect(),
            agent_mounts: mounts.cloned().collect(),
            gateway: self.listen.agents,
            egress: self.egress.clone(),
            placeholders: self
                .credential
                .iter()
                .flat_map(|entry| entry.get_ref().placeholders())
                .collect(),
        }
    }
}

impl Default for Listen {
    fn default() -> Self {
        Self { agents: ([127, 0, 0, 1], 8700).into(), console: ([127, 0, 0, 1], 8701).into() }
    }
}
