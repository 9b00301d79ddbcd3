//! What a run is given.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, WrapErr, bail, ensure};
use rustix::fs::FileType;
use secrecy::ExposeSecret;

use super::Project;
use super::agent::Agent;
use crate::app::Config;
use crate::identity::Grant;
use crate::model::run::{LentCredential, ProfileUse, Run};
use crate::sandbox::{self, AgentConfig, Occupant, Plan, Settings};
use crate::secrets::mask_file_text;
use crate::workspace::{self, Access, Protection, Workspace, git};

pub struct Request<'a> {
    agent: &'a AgentConfig,
    plan: Plan,
    git_settings: git::Settings,
    profile: Option<ProfileUse>,
    /// Secrets that the gateway does not know yet when the run goes on the record.
    lent: Vec<LentCredential>,
}

pub fn sandbox_for(
    config: &Config,
    agent: &AgentConfig,
    command: Vec<OsString>,
    folder: PathBuf,
    git_settings: &git::Settings,
) -> Result<Plan> {
    let write = Vec::from_iter(agent.write.iter().map(|mount| mount.resolve(&config.file)));
    check_folder(&folder, &write)?;
    check_streams()?;
    let mut variables = sandbox::inherited(&[]);
    variables.extend(sandbox::git_identity(git_settings));
    for (name, value) in &agent.env {
        variables.insert(name.into(), config.file.expand(value)?.expose_secret().into());
    }
    Ok(Plan {
        command,
        read: agent.read.iter().map(|mount| mount.resolve(&config.file)).collect(),
        write: write.into_iter().chain([folder.clone()]).collect(),
        folder,
        variables,
        occupant: if agent.nested_sandboxes { Occupant::NestingAgent } else { Occupant::Agent },
        protection: Protection::default(),
        terminal: None,
        home: Default::default(),
        copies: Vec::new(),
    })
}

impl<'a> Request<'a> {
    pub fn new(
        config: &Config,
        agent: &'a AgentConfig,
        command: Vec<OsString>,
        folder: PathBuf,
        profile: Option<&Agent>,
    ) -> Result<Self> {
        let git_settings = git::user_settings();
        let mut plan = sandbox_for(config, agent, command, folder, &git_settings)?;
        if let Some(Agent { profiles, root, used, .. }) = profile {
            if *root != plan.folder {
                plan.write.insert(0, root.clone());
            }
            let history = Path::new(workspace::HISTORIES).join(Project::id(root)).join(&used.name);
            profiles.apply(used, config, Some(&history), &mut plan)?;
        }
        // Only a folder that exists can be hidden.
        for own in workspace::run_settings_folders() {
            if plan.write.iter().any(|it| own.starts_with(it)) {
                std::fs::create_dir_all(own).into_diagnostic()?;
            }
        }
        let lent = profile.map(|it| it.credentials.clone()).unwrap_or_default();
        Ok(Self { agent, plan, git_settings, profile: profile.map(|it| it.used.clone()), lent })
    }

    /// Its `write` is filled in from the workspace.
    pub fn record(&self, grant: &Grant) -> Run {
        let Self { agent, plan, .. } = self;
        let caps = [
            agent.time.map(|time| format!("time {time}")),
            agent.memory.map(|memory| format!("memory {memory}")),
            agent.processes.map(|processes| format!("processes {processes}")),
        ];
        let secrets = || self.lent.iter().filter_map(|it| it.secret.text());
        let hosts = BTreeSet::from_iter(self.lent.iter().map(|it| it.host.to_string()));
        Run {
            command: plan
                .command
                .iter()
                .map(|word| mask_file_text(&word.to_string_lossy()))
                .map(|word| secrets().fold(word, |word, secret| word.replace(secret, "***")))
                .collect(),
            folder: plan.folder.display().to_string(),
            user: user(),
            groups: grant.groups.clone(),
            read: plan.read.iter().map(|path| path.display().to_string()).collect(),
            write: Vec::new(),
            caps: caps.into_iter().flatten().collect(),
            lent_for: hosts.into_iter().collect(),
            profile: self.profile.clone(),
        }
    }

    pub fn open_workspace(self, settings: &Settings) -> Result<(Workspace, Plan)> {
        let Self { agent, mut plan, git_settings, .. } = self;
        // A grant that would be refused is not read first.
        plan.check(settings)?;
        let real = |paths: &[PathBuf]| {
            Vec::from_iter(paths.iter().filter_map(|it| it.canonicalize().ok()))
        };
        let granted = real(plan.write.split_last().map_or(&[], |(_, granted)| granted));
        let hidden = real(&settings.private_paths());
        let access = Access {
            folder: &plan.folder,
            granted: &granted,
            hidden: &hidden,
            may_change: &agent.may_change,
            git_settings: &git_settings,
        };
        let opened = Workspace::open(&access).into_diagnostic();
        let (workspace, protection) =
            opened.wrap_err("cannot note the folder's state before the run")?;
        plan.write.extend_from_slice(workspace.roots());
        Ok((workspace, Plan { protection, ..plan }))
    }
}

fn user() -> String {
    let id = rustix::process::getuid().as_raw();
    std::env::var("USER").map_or(format!("uid {id}"), |name| format!("{name} (uid {id})"))
}

pub fn check_folder(folder: &Path, write: &[PathBuf]) -> Result<()> {
    let has = |folder: &Path, names: &[&str]| names.iter().any(|name| folder.join(name).exists());
    let signs = [".ssh", ".bashrc", ".zshrc"];
    let own_signs = [".profile", ".aws", ".netrc", ".claude/.credentials.json", ".codex/auth.json"];
    let is_own_home =
        |home: PathBuf| home.starts_with(folder) && (has(&home, &signs) || has(&home, &own_signs));
    // A project may have a `.profile` too.
    let has_home = has(folder, &signs)
        || (has(folder, &[".profile"]) && !has(folder, &[".git"]))
        || std::env::home_dir().is_some_and(is_own_home);
    if folder.parent().is_none() || has_home && !write.iter().any(|it| it == folder) {
        bail!(
            help = "Run it from a project's folder.",
            "the sandbox could change all of {}, where keys and shell start-up files are kept",
            folder.display()
        );
    }
    Ok(())
}

/// From an open folder, every file of the host can be reached.
fn check_streams() -> Result<()> {
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let kind = rustix::fs::fstat(stream).map(|stat| FileType::from_raw_mode(stat.st_mode));
        ensure!(
            kind != Ok(FileType::Directory),
            "a standard stream is a folder, which cannot go into a sandbox"
        );
    }
    Ok(())
}
