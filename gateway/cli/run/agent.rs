//! Sets a profile's agent up for a project: its config, packs, keys, settings and history.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, WrapErr, bail};

use super::project::Project;
use crate::app::Config;
use crate::base::text;
use crate::cli::own_config;
use crate::identity::Grant;
use crate::model::Principal;
use crate::model::run::{LentCredential, ProfileUse};
use crate::policy::{Rules, packs};
use crate::profile::{Applied, Found, Profile, SignIn};
use crate::sandbox::{self, Home, Plan};
use crate::workspace;

/// The profiles of one run.
pub struct Profiles {
    pub agent: Profile,
    tools: Profile,
}

/// An agent that is ready to start.
pub struct Agent {
    pub profiles: Profiles,
    /// The project's folder, which holds the working folder.
    pub root: PathBuf,
    pub used: ProfileUse,
    pub credentials: Vec<LentCredential>,
    /// The hash of the rules, if a running gateway has yet to load them.
    pub new_rules: Option<String>,
    /// What to tell the person.
    pub summary: Vec<String>,
}

impl Profiles {
    pub fn load(name: &str) -> Result<Self> {
        let folder = &own_config::folder()?;
        Ok(Self { agent: Profile::load(name, folder)?, tools: Profile::of_tools()? })
    }

    pub fn command(&self, arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>> {
        let command = &self.agent.command;
        if let Some(program) = command.first().filter(|it| which::which(it).is_err()) {
            bail!(help = "Install it first, outside the sandbox.", "{program} is not on the PATH");
        }
        Ok(command.iter().map(OsString::from).chain(arguments).collect())
    }

    /// The host's own folder for the agent would show its sign-in, and take the sandbox's settings.
    fn check_grants<'a>(
        &self,
        plan: &Plan,
        files: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<()> {
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let home = real(&std::env::home_dir().unwrap_or_default());
        let folders = files.filter_map(|file| Some(home.join(file).parent()?.to_owned()));
        let sign_ins = self.agent.sign_in.iter().filter_map(SignIn::file_on_host);
        for own in folders.chain(sign_ins.map(|file| real(&file))) {
            let mut granted = plan.read.iter().chain(&plan.write);
            if let Some(grant) = granted.find(|grant| own.starts_with(real(grant))) {
                bail!(
                    help = "Run it from a project's folder. In `read` and `write`, name only what it needs in there, such as one file.",
                    "the sandbox would get all of {}, where the agent's own sign-in or settings lie",
                    grant.display()
                );
            }
        }
        Ok(())
    }

    /// Gives the plan its variables and its home, with the history that lies in `history`.
    pub fn apply(
        &self,
        used: &ProfileUse,
        config: &Config,
        history: Option<&Path>,
        plan: &mut Plan,
    ) -> Result<()> {
        let gateway = sandbox::gateway_url(&config.sandbox());
        let searches_tools = config.agent.get(&used.name).is_some_and(|agent| agent.search_tools);
        let Applied { variables, files } =
            Applied::of(&[&self.tools, &self.agent], used, &plan.folder, &gateway, searches_tools)?;
        self.check_grants(plan, files.keys())?;
        // Those of the config's `[agent]` section win.
        for (name, value) in variables {
            plan.variables.entry(name.into()).or_insert(value.into());
        }
        let mut kept = Vec::new();
        for (path, history) in self.agent.keep.iter().filter_map(|it| Some((&it.0, history?))) {
            // Each is a mount of its own, so no link that an agent makes in one is followed here.
            let folder =
                workspace::make_folder(history.join(path.to_string_lossy().replace('/', "%")));
            kept.push((
                folder.into_diagnostic().wrap_err("cannot keep the agent's history")?,
                path.clone(),
            ));
        }
        let remove =
            self.agent.remove.iter().filter(|_| history.is_some()).map(|it| it.0.clone()).collect();
        plan.home = Home::new(kept, remove, files)?;
        Ok(())
    }
}

impl Agent {
    /// Adds to `grant` the groups of its packs, and its project's repository.
    pub fn set_up(
        profiles: Profiles,
        config_file: &Path,
        folder: &Path,
        yes: bool,
        grant: &mut Grant,
    ) -> Result<(Self, Config)> {
        let is_own = own_config::path().is_ok_and(|own| own == config_file);
        let existing =
            (!is_own || config_file.exists()).then(|| Config::load(config_file)).transpose()?;
        let mut found = provider_sign_ins(&profiles.agent, &grant.agent, existing.as_ref())?;
        let project = Project::load(folder)?.map_or_else(|| Project::settle(folder, yes), Ok)?;
        let mut packs = project.packs.clone();
        packs.extend(profiles.agent.packs.iter().cloned());
        packs.extend(found.iter().filter_map(|it| it.sign_in.pack.clone()));
        let for_tools = profiles
            .tools
            .sign_in
            .iter()
            .filter(|it| it.pack.iter().all(|pack| packs.contains(pack)));
        found.extend(for_tools.filter_map(|it| {
            it.in_config(has_credential(existing.as_ref())).or_else(|| it.find())
        }));

        let has_changed = is_own && add_rules(&packs, &profiles.agent, &grant.agent)?;
        let config = Config::load(config_file)?;
        let rules = Rules::load(config.snapshot(&config.policies())?)?;
        if is_own {
            grant.groups.extend(packs.iter().cloned());
        }
        config.agent_groups().add(&grant.agent, &mut grant.groups);
        grant.claims.extend(
            project
                .repository
                .iter()
                .map(|it| (packs::origin_claim(&it.forge), it.name.clone().into())),
        );
        let principal =
            Principal::imagined(&grant.agent, grant.groups.clone(), grant.claims.clone());
        let servers = config.mcp.keys().map(ToString::to_string);
        let (servers, unusable) = servers.partition(|server| rules.could_use(&principal, server));
        let used = ProfileUse {
            name: grant.agent.clone(),
            sign_ins: found.iter().map(|it| it.sign_in.name.clone()).collect(),
            values: found.iter().flat_map(|it| it.values.clone()).collect(),
            servers,
        };

        let keys = found.iter().map(|it| format!("{} ({})", it.sign_in.name, it.source));
        let (present, missing): (Vec<_>, Vec<_>) =
            packs.iter().cloned().partition(|it| has_pack(&config, it));
        let lines = [
            ("may write to", vec![folder.display().to_string()]),
            ("packs", present),
            ("packs that its config lacks (tollhouse init --pack)", missing),
            ("kept in the gateway", keys.collect()),
            ("own repository", vec![own_repository(&project, &config)]),
            ("MCP servers", used.servers.clone()),
            ("MCP servers that no rule lets it use", unusable),
            ("change these in", vec![Project::file(folder)?.display().to_string()]),
            ("add rules in", vec![config.policies().join("*.cedar").display().to_string()]),
            (
                "approve at",
                vec![format!(
                    "{}, or with `tollhouse approvals`",
                    config.console.url(config.listen.console)
                )],
            ),
        ];
        let lines = lines.into_iter().filter(|(_, items)| !items.is_empty());
        let summary = lines
            .map(|(label, items)| {
                text::line(&format!("{label}: {}", items.join(", "))).into_owned()
            })
            .collect();
        let credentials = found.into_iter().flat_map(|it| it.credentials).collect();
        let new_rules = has_changed.then(|| rules.hash().to_owned());
        Ok((Self { profiles, root: folder.into(), used, credentials, new_rules, summary }, config))
    }
}

fn has_credential(config: Option<&Config>) -> impl Fn(&crate::model::Host) -> bool {
    move |host| {
        config.iter().flat_map(|it| &it.credential).any(|entry| entry.get_ref().host() == host)
    }
}

/// A config's own credentials come before those of the person who starts the run.
fn provider_sign_ins<'a>(
    profile: &'a Profile,
    name: &str,
    config: Option<&Config>,
) -> Result<Vec<Found<'a>>> {
    let configured = profile.sign_in.iter().filter_map(|it| it.in_config(has_credential(config)));
    let mut found =
        Vec::from_iter(configured.chain(profile.sign_in.iter().filter_map(|it| it.find())));
    let mut names = BTreeSet::new();
    found
        .retain(|it| (names.is_empty() || profile.every_sign_in) && names.insert(&it.sign_in.name));
    if found.is_empty() && !profile.sign_in.is_empty() {
        let sources = BTreeSet::from_iter(profile.sign_in.iter().flat_map(|it| it.sources()));
        bail!(
            help = "Set one of those variables, or sign in with the agent outside the sandbox. The gateway keeps the key.",
            "there is no key for {name} in {}",
            Vec::from_iter(sources).join(", ")
        );
    }
    Ok(found)
}

fn has_pack(config: &Config, name: &str) -> bool {
    config.policies().join(format!("packs/{name}/policy.cedar")).exists()
}

/// Brings the user's own config up to what the run needs, and says whether that changed it.
fn add_rules(packs: &BTreeSet<String>, profile: &Profile, agent: &str) -> Result<bool> {
    let _lock = own_config::open()?;
    let config = Config::load(&own_config::path()?)?;
    let mut has_changed = false;
    for pack in packs.iter().filter(|pack| !has_pack(&config, pack)) {
        own_config::add_pack(&config, pack)?;
        has_changed = true;
    }
    for (name, text) in profile.rule_files(agent) {
        let path = config.policies().join(name);
        if std::fs::read_to_string(&path).ok() != text {
            match text {
                Some(text) => own_config::write(&path, &text)?,
                None => std::fs::remove_file(path).into_diagnostic()?,
            }
            has_changed = true;
        }
    }
    Ok(has_changed)
}

fn own_repository(project: &Project, config: &Config) -> String {
    match &project.repository {
        Some(it) if config.pack.takes_origin(&it.forge) => it.clone().into(),
        Some(it) => {
            format!("none, since `repositories` of [pack.{}] does not list \"origin\"", it.forge)
        }
        None => "none on github.com or gitlab.com, so no push passes unasked".into(),
    }
}
