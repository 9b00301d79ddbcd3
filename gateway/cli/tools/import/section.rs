//! One server of a client's, as a section of the config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use toml::{Table, Value as Toml};
use url::Url;

use super::clients::{ClientFile, Entry};
use super::packages::Package;
use super::values::{Values, has_variable, is_secret, settled};
use super::{Questions, SERVERS};
use crate::cli::tools::draft::Draft;
use crate::sandbox::{Need, draft_manifest};
use crate::upstream::mcp::config::{is_own_header, names_a_secret};

const DECLINED: &str = "it was not confirmed";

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
}

impl Section<'_> {
    /// An error says why it cannot move.
    pub fn write(&mut self, entry: &Entry) -> Result<String, String> {
        let command = Vec::from_iter(entry.command().iter().map(|word| self.file.respell(word)));
        let toml = match (command.is_empty(), &entry.url) {
            _ if entry.is_disabled() => return Err("it is disabled".into()),
            (false, None) => self.stdio(entry, command)?,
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

    fn note(&mut self, predicate: &str) {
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

    fn stdio(&mut self, entry: &Entry, words: Vec<String>) -> Result<String, String> {
        let name = self.values.server;
        let program =
            words.first().and_then(|it| Path::new(it).file_name()?.to_str()).unwrap_or_default();
        if program == "tollhouse" {
            return Err("it already runs tollhouse".into());
        }
        let is_container = ["docker", "podman"].contains(&program);
        let mut variables = self.variables(entry)?;
        if let Some(bridge) = Package::of(&words)?.filter(|package| package.name() == "mcp-remote")
        {
            return self.bridged(entry, &bridge.arguments, &variables);
        }
        let mut folder = entry.cwd.as_deref().map(|cwd| self.path(cwd)).transpose()?;
        let mut command = self.values.command(&words, self.file.has_variables());
        let package = Package::of(&command)?;
        let shown = shlex::try_join(command.iter().map(String::as_str))
            .map_err(|_| "its command has a NUL in it")?;
        let verb = if package.is_some() { "Install and run" } else { "Run" };
        let unconfined = if is_container { ", unconfined but for its container" } else { "" };
        self.questions
            .ask(&format!("{verb} `{shown}` as {name}{unconfined}?"))
            .then_some(())
            .ok_or(DECLINED)?;

        let own_folder = self.folder.join(SERVERS).join(name);
        let start = folder.clone().unwrap_or(self.file.project.clone());
        if let Some(package) = &package {
            let program = self.program_of(package, &start, &own_folder.join("code"))?;
            command = [program.display().to_string()]
                .into_iter()
                .chain(package.arguments.clone())
                .collect();
            for (_, variable, file) in DATA_FILES.iter().filter(|(it, ..)| *it == package.name()) {
                if !variables.contains_key(*variable) {
                    std::fs::create_dir_all(own_folder.join("data"))
                        .map_err(|error| error.to_string())?;
                    variables.insert(
                        (*variable).into(),
                        own_folder.join("data").join(file).display().to_string(),
                    );
                    self.note(&format!("starts with no data. To keep what it has, copy its {file} to {SERVERS}/{name}/data/."));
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
        let sandbox = self.sandbox(Draft::of(&command, &settings, &start), &toml, !env.is_empty());
        Ok(format!("{toml}\n[mcp.{name}.sandbox]\n{sandbox}"))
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

    /// `mcp-remote URL --header "Name: value"` is a remote server by another road.
    fn bridged(
        &mut self,
        entry: &Entry,
        arguments: &[String],
        variables: &BTreeMap<String, String>,
    ) -> Result<String, String> {
        let url =
            arguments.iter().find(|word| word.starts_with("http")).ok_or("it names no URL")?;
        let headers =
            arguments.iter().zip(arguments.iter().skip(1)).filter(|(flag, _)| *flag == "--header");
        let headers =
            headers.filter_map(|(_, header)| header.split_once(':')).map(|(name, value)| {
                let fill = |value: String, (name, it): (&String, &String)| {
                    value.replace(&format!("${{{name}}}"), it)
                };
                (name.trim().to_owned(), variables.iter().fold(value.trim().to_owned(), fill))
            });
        self.remote(entry, url, headers.collect())
    }

    fn remote(
        &mut self,
        entry: &Entry,
        url: &str,
        headers: BTreeMap<String, String>,
    ) -> Result<String, String> {
        let name = self.values.server;
        let url =
            settled(url).ok_or("its URL has a variable that is not set, or may be a secret")?;
        let is_plain =
            |url: &Url| url.scheme().starts_with("http") && !url.authority().contains('@');
        let url =
            Url::parse(&url).ok().filter(is_plain).ok_or("its URL is not plain HTTP or HTTPS")?;
        if entry.kind.eq_ignore_ascii_case("sse")
            || url.path().trim_end_matches('/').ends_with("/sse") && entry.kind.is_empty()
        {
            return Err(
                "it uses the deprecated SSE transport. Most such servers have a /mcp address too"
                    .into(),
            );
        }
        if url.query_pairs().any(|(key, value)| is_secret(&key, &value))
            || crate::secrets::looks_secret(url.path())
        {
            return Err("its URL holds a credential, which would be written to the config".into());
        }
        self.questions
            .ask(&format!("Connect to {url} as {name}?"))
            .then_some(())
            .ok_or(DECLINED)?;
        let host = format!(
            "{}:{}",
            url.host_str().unwrap_or_default(),
            url.port_or_known_default().unwrap_or_default()
        );
        let (mut fixed, mut credentials) = (Table::new(), String::new());
        for (header, value) in headers.iter().filter(|(header, _)| !is_own_header(header)) {
            let plain =
                settled(value).filter(|it| !names_a_secret(header) && !is_secret(header, it));
            let written =
                plain.clone().unwrap_or_else(|| self.values.template(header, value, false));
            if !self.questions.ask(&format!("  Send it {header}: {written}?")) {
                continue;
            }
            if plain.is_some() {
                fixed.insert(header.clone(), written.into());
            } else {
                let [host, path, header, value] =
                    [&host, url.path(), header, &written].map(Toml::from);
                credentials += &format!(
                    "\n[[credential]]\nhost = {host}\npath = {path}\nheader = {header}\nvalue = {value}\n"
                );
            }
        }
        let mut toml = format!("[mcp.{name}]\nurl = {}\n", Toml::from(url.as_str()));
        for (key, table) in [("headers", fixed), ("oauth", self.oauth(entry))] {
            if !table.is_empty() {
                toml += &format!("{key} = {}\n", Toml::from(table));
            }
        }
        if credentials.is_empty() {
            self.note(&format!(
                "has no key. If the client signs in to it, run `tollhouse tools login {name}`."
            ));
        }
        Ok(toml + &credentials)
    }

    fn oauth(&mut self, entry: &Entry) -> Table {
        let given = |keys: &[&str]| keys.iter().find_map(|key| entry.oauth.get(*key));
        let mut table = Table::new();
        let id = given(&["clientId", "CLIENT_ID", "client_id"]).and_then(Value::as_str);
        let id = id.map(|id| self.file.respell(id)).filter(|id| {
            !has_variable(id) || self.questions.ask(&format!("  Send it the client id {id}?"))
        });
        table.extend(id.map(|id| ("client_id".into(), id.into())));
        let scopes = match given(&["scopes", "scope"]).unwrap_or(&entry.scopes) {
            Value::Array(all) => all.iter().filter_map(Value::as_str).collect(),
            other => Vec::from_iter(other.as_str().unwrap_or_default().split_whitespace()),
        };
        table.extend((!scopes.is_empty()).then(|| ("scopes".into(), scopes.into())));
        let port = given(&["callbackPort"]).map(|port| format!("http://localhost:{port}/callback"));
        let callback = given(&["redirectUri"]).and_then(Value::as_str).map(str::to_owned).or(port);
        let is_local = |url: &String| {
            Url::parse(url).is_ok_and(|it| it.scheme() == "http" && crate::net::is_secure(&it))
        };
        table.extend(callback.filter(is_local).map(|url| ("callback".into(), url.into())));
        if given(&["clientSecret", "CLIENT_SECRET", "client_secret"]).is_some() {
            self.note("has a client secret. Add it as `oauth.client_secret`, with the `oauth.issuer` that it is for.");
        }
        table
    }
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
