//! One server of a client's, as a section of the config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use toml::{Table, Value as Toml};

use super::clients::{ClientFile, Entry};
use super::packages::Package;
use super::values::{Values, is_secret, settled};
use super::{Endpoint, Questions, SERVERS};
use crate::cli::tools::draft::{Draft, is_too_wide};
use crate::sandbox::{Need, draft_manifest};

pub(super) const DECLINED: &str = "it was not confirmed";

/// The variable that says where a package keeps its data, if by default that is beside its code.
const DATA_FILES: [(&str, &str, &str); 1] =
    [("@modelcontextprotocol/server-memory", "MEMORY_FILE_PATH", "memory.jsonl")];

pub struct Section<'a> {
    pub file: &'a ClientFile,
    /// The config's.
    pub folder: &'a Path,
    pub questions: Questions,
    pub values: Values<'a>,
    pub manifest: Option<String>,
    /// Those that it is granted by name.
    pub hosts: Vec<String>,
    /// The remote servers so far.
    pub endpoints: &'a mut Vec<Endpoint>,
}

impl Section<'_> {
    /// An error says why it cannot move.
    pub fn write(&mut self, entry: &Entry) -> Result<String, String> {
        let command = Vec::from_iter(entry.command().iter().map(|word| self.file.respell(word)));
        let toml = match (command.is_empty(), &entry.url) {
            _ if entry.is_disabled() => return Err("it is disabled".into()),
            (false, None) => {
                let code = self.folder.join(SERVERS).join(self.values.server).join("code");
                let was_there = code.symlink_metadata().is_ok();
                // What is left of a failed import would stop the next.
                let undo = |_: &String| drop((!was_there).then(|| std::fs::remove_dir_all(&code)));
                self.stdio(entry, command).inspect_err(undo)?
            }
            (true, Some(url)) => {
                self.remote(entry, &self.file.respell(url), entry.headers(self.file))?
            }
            _ => return Err("it needs either `command` or `url`".into()),
        };
        if entry.limits_tools() {
            self.note(
                "had some of its tools turned off in the client. Leave those out of its permits.",
            );
        }
        Ok(toml)
    }

    pub(super) fn note(&mut self, predicate: &str) {
        self.values.notes.push(format!("{} {predicate}", self.values.server));
    }

    fn path(&self, spelt: &str) -> Result<PathBuf, String> {
        let path = settled(&self.file.respell(spelt))
            .ok_or_else(|| format!("{spelt} has a variable that is not set"))?;
        let in_home =
            path.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        Ok(in_home.unwrap_or_else(|| self.file.project.join(path)).components().collect())
    }

    fn variables(&self, entry: &Entry) -> Result<BTreeMap<String, String>, String> {
        let mut variables = BTreeMap::new();
        if let Some(file) = &entry.env_file {
            let file = self.path(file)?;
            let text = std::fs::read_to_string(&file)
                .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            for line in lines.filter(|line| !line.starts_with('#')) {
                let Some((name, value)) = line.trim_start_matches("export ").split_once('=') else {
                    continue;
                };
                let words = shlex::split(value).unwrap_or_else(|| vec![value.into()]);
                variables.insert(name.trim().to_owned(), words.join(" "));
            }
        }
        variables.extend(entry.variables(self.file));
        Ok(variables)
    }

    fn stdio(&mut self, entry: &Entry, mut words: Vec<String>) -> Result<String, String> {
        let name = self.values.server;
        let mut variables = self.variables(entry)?;
        variables.extend(take_assignments(&mut words));
        let program =
            words.first().and_then(|it| Path::new(it).file_name()?.to_str()).unwrap_or_default();
        if program == "tollhouse" {
            return Err("it already runs tollhouse".into());
        }
        // A project can ship a program of that name.
        let is_installed =
            |it: &String| !it.contains('/') || it.starts_with("/usr/") && !it.contains("..");
        let is_container =
            ["docker", "podman"].contains(&program) && words.first().is_some_and(is_installed);
        if let Some(bridge) = Package::of(&words)?.filter(|package| package.name() == "mcp-remote")
        {
            return self.bridged(entry, &bridge.arguments, &variables);
        }
        let mut folder = entry.cwd.as_deref().map(|cwd| self.path(cwd)).transpose()?;
        let mut command = self.values.command(&words, self.file.has_variables());
        let is_script_hidden = |(old, new): (&String, &String)| {
            new.contains("${env:") && old.contains(' ') && !new.contains(' ')
        };
        let after_c = words
            .iter()
            .zip(words.iter().zip(&command).skip(1))
            .filter(|(flag, _)| ["-c", "-lc"].contains(&flag.as_str()));
        if after_c.map(|(_, script)| script).any(is_script_hidden) {
            return Err("its shell command holds a credential; move that to its `env`".into());
        }
        let package = Package::of(&command)?;
        let start = folder.clone().unwrap_or(self.file.project.clone());
        let shown = shlex::try_join(command.iter().map(String::as_str))
            .map_err(|_| "its command has a NUL in it")?;
        let verb = if package.is_some() { "Install and run" } else { "Run" };
        let unconfined = if is_container { ", unconfined but for its container" } else { "" };
        let mut place =
            folder.as_ref().map(|it| format!(", in {}", it.display())).unwrap_or_default();
        for word in command.iter().take(2).filter(|it| Path::new(it).is_relative()) {
            let real = start.join(word).canonicalize().ok();
            let outside = real.filter(|it| !it.starts_with(&self.file.project));
            place.extend(outside.map(|it| format!(", where {word} is {}", it.display())));
        }
        self.questions
            .ask(&format!("{verb} `{shown}` as {name}{place}{unconfined}?"))
            .then_some(())
            .ok_or(DECLINED)?;

        let own_folder = self.folder.join(SERVERS).join(name);
        if let Some(package) = &package {
            let program = self.program_of(package, &start, &own_folder.join("code"))?;
            command = [program.display().to_string()]
                .into_iter()
                .chain(package.arguments.clone())
                .collect();
            for (_, variable, file) in DATA_FILES.iter().filter(|(it, ..)| *it == package.name()) {
                let named = variables.get(*variable).map(|it| self.path(it)).transpose()?;
                if named.as_deref().and_then(Path::parent).is_none_or(is_too_wide) {
                    let moved =
                        self.move_data(named.as_deref(), &own_folder.join("data").join(file))?;
                    variables.insert((*variable).into(), moved);
                }
            }
        } else if let Some((project, direct)) = without_uv(&command, &start)? {
            (folder, command) = (Some(project), direct);
        }
        let start = folder.clone().unwrap_or(start);
        if !start.is_dir() {
            return Err(format!("its folder {} does not exist", start.display()));
        }
        if let Some(lost) =
            command.iter().take(2).find(|it| it.starts_with("./") && !start.join(it).exists())
        {
            return Err(format!("{lost} is not in {}; give its full path", start.display()));
        }

        let mut env = Table::new();
        let mut settings = Vec::new();
        for (key, value) in &variables {
            let noted = self.values.notes.len();
            let template = self.values.template(key, value, true);
            if self.questions.ask(&format!("  Give it {key}={template}?")) {
                settings.extend(settled(value).filter(|value| !is_secret(key, value)));
                env.insert(key.clone(), template.into());
            } else {
                self.values.notes.truncate(noted);
            }
        }
        let mut toml = format!("[mcp.{name}]\ncommand = {}\n", Toml::from(command.clone()));
        let is_relative = command.iter().any(|word| {
            word == "-m"
                || word.contains(['.', '/'])
                    && Path::new(word).is_relative()
                    && start.join(word).exists()
        });
        if folder.is_some() || self.file.is_of_project || is_relative {
            toml += &format!("cwd = {}\n", Toml::from(start.display().to_string()));
        }
        if !env.is_empty() {
            toml += &format!("env = {}\n", Toml::from(env.clone()));
        }
        if is_container {
            self.note("starts a container, and so runs outside Tollhouse's sandbox. Its own requests are not governed.");
            return Ok(toml + "sandbox = false\n");
        }
        let draft = Draft::of(&command, &settings, &start);
        if let Some(file) = &draft.ungrantable {
            return Err(format!(
                "it could not write {} when confined; put that in a folder of its own",
                file.display()
            ));
        }
        let sandbox = self.sandbox(draft, &toml, !env.is_empty());
        Ok(format!("{toml}\n[mcp.{name}.sandbox]\n{sandbox}"))
    }

    /// Gives a file of data a folder of its own, which can be granted.
    fn move_data(&mut self, old: Option<&Path>, new: &Path) -> Result<String, String> {
        let failed = |error| format!("cannot make {}: {error}", new.display());
        std::fs::create_dir_all(new.parent().unwrap_or(new)).map_err(failed)?;
        let old = old.map_or("its file".into(), |old| old.display().to_string());
        self.note(&format!(
            "now keeps its data in {}. To keep what it has, copy {old} there.",
            new.display()
        ));
        Ok(new.display().to_string())
    }

    /// `npx` prefers a package that the project has installed.
    fn program_of(
        &self,
        package: &Package,
        start: &Path,
        folder: &Path,
    ) -> Result<PathBuf, String> {
        let local = start.join("node_modules/.bin").join(package.name());
        match package.specs == [package.name()] && local.exists() {
            true => Ok(local),
            false => package.install(folder),
        }
    }

    /// `section` is what has been written of the server so far.
    fn sandbox(&mut self, mut draft: Draft, section: &str, has_variables: bool) -> Table {
        let name = self.values.server;
        draft
            .needs
            .retain(|need, why| self.questions.ask(&format!("  Grant it {need}, since {why}?")));
        let hosts = draft.needs.keys().filter(|need| matches!(need, Need::Host(_)));
        let hosts = Vec::from_iter(hosts.map(|need| need.setting().1));
        let mut table = draft.settings();
        table.insert("manifest".into(), format!("{SERVERS}/{name}/manifest.json").into());
        if !hosts.is_empty() && !hosts.iter().any(|host| host == "*") {
            let is_given = |key: &&String| {
                ["}", ":-"].iter().any(|end| section.contains(&format!("{key}{end}")))
            };
            let question = |key| format!("  Let it send the key in {key} to {}?", hosts.join(", "));
            let keys = self
                .values
                .keys
                .iter()
                .filter(is_given)
                .filter(|key| self.questions.ask(&question(*key)));
            let keys = Vec::from_iter(keys.cloned());
            table.extend((!keys.is_empty()).then(|| ("keys".into(), keys.into())));
            self.hosts = hosts;
        }
        let grants =
            Vec::from_iter(draft.settings().iter().map(|(key, list)| format!("{key} = {list}")))
                .join(", ");
        self.note(&match grants.is_empty() {
            true => format!("is confined, with no files and no network. `tollhouse tools manifest {name}` looks for what it needs."),
            false => format!("is confined, with {grants}."),
        });
        self.manifest =
            Some(draft_manifest(name, draft.needs.keys(), has_variables, draft.runs_programs));
        table
    }
}

/// Takes `env NAME=value` off the start of a command.
fn take_assignments(words: &mut Vec<String>) -> Vec<(String, String)> {
    let is_env = words.first().is_some_and(|it| ["env", "/usr/bin/env"].contains(&it.as_str()));
    let pairs = words.iter().skip(1).map_while(|word| word.split_once('='));
    let pairs = Vec::from_iter(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let has_flags = words.iter().take(pairs.len() + 2).any(|word| word.starts_with('-'));
    if !is_env || has_flags || words.len() < pairs.len() + 2 {
        return Vec::new();
    }
    words.drain(..=pairs.len());
    pairs
}

/// `uv run` wants the network and a cache. The project's own environment runs the same thing.
/// Gives the project's folder and that command.
fn without_uv(command: &[String], start: &Path) -> Result<Option<(PathBuf, Vec<String>)>, String> {
    if !command.first().is_some_and(|it| Path::new(it).ends_with("uv")) {
        return Ok(None);
    }
    let mut project = start.to_owned();
    let mut words = command.iter().skip(1);
    let named = loop {
        match words.next().ok_or("its command names nothing for uv to run")?.as_str() {
            "run" | "--frozen" | "--locked" | "--quiet" | "-q" | "--no-sync" => {}
            "--directory" | "--project" => {
                project = start.join(words.next().map_or("", String::as_str))
            }
            flag if flag.starts_with('-') => {
                return Err(format!(
                    "uv's {flag} cannot be carried over; install the server, and name its program"
                ));
            }
            named => break named,
        }
    };
    let is_script = Path::new(named).extension().is_some_and(|ending| ending == "py");
    let program = project.join(".venv/bin").join(if is_script { "python" } else { named });
    if !program.exists() {
        return Err(format!("{} does not exist; run `uv sync` there first", program.display()));
    }
    let start = [program.display().to_string()].into_iter().chain(is_script.then(|| named.into()));
    Ok(Some((project, start.chain(words.cloned()).collect())))
}
