//! Where MCP clients keep their servers, and how each spells them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use miette::{IntoDiagnostic, Result, WrapErr};
use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::spelt;
use crate::base::text::pattern;

const IN_PROJECT: [&str; 8] = [
    ".mcp.json",
    ".codex/config.toml",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".vscode/mcp.json",
    ".vscode/settings.json",
    "opencode.json",
    "opencode.jsonc",
];
const IN_HOME: [&str; 4] =
    [".claude.json", ".codex/config.toml", ".cursor/mcp.json", ".gemini/settings.json"];
const IN_CONFIG_FOLDER: [&str; 5] = [
    "Claude/claude_desktop_config.json",
    "Code/User/mcp.json",
    "Code/User/settings.json",
    "opencode/opencode.json",
    "opencode/opencode.jsonc",
];
/// As JSON pointers. The last is opencode's.
const SERVERS_AT: [&str; 6] =
    ["/mcpServers", "/servers", "/mcp_servers", "/mcp/servers", "/mcp.servers", "/mcp"];

static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\$\{([^}]+)\}|\{((?:env|file):[^}]+)\}|\$([A-Za-z_]\w*)"));

/// How a client spells variables, if it has any.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spelling {
    None,
    /// `${NAME}`, `${env:NAME}` and `${input:id}`.
    Braces,
    /// `$NAME` too.
    Gemini,
    /// `{env:NAME}` and `{file:PATH}`.
    Opencode,
}

pub struct ClientFile {
    pub path: PathBuf,
    /// Where the client would start its servers.
    pub project: PathBuf,
    /// Whether it is a project's own file, and not the user's.
    pub is_of_project: bool,
    settings: Value,
    servers_at: &'static str,
    spelling: Spelling,
}

/// One server, under the keys of any client.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    #[serde(rename = "type", alias = "transport")]
    pub kind: String,
    command: Value,
    args: Option<Vec<Value>>,
    #[serde(alias = "environment")]
    env: Option<BTreeMap<String, Value>>,
    env_vars: Vec<Value>,
    #[serde(rename = "envFile")]
    pub env_file: Option<String>,
    pub cwd: Option<String>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    pub url: Option<String>,
    #[serde(alias = "http_headers")]
    headers: Option<BTreeMap<String, Value>>,
    env_http_headers: BTreeMap<String, String>,
    bearer_token_env_var: Option<String>,
    #[serde(alias = "auth")]
    pub oauth: Value,
    pub scopes: Value,
    disabled: bool,
    enabled: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

fn config_folder(home: &Path) -> PathBuf {
    std::env::var_os("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from)
}

/// The clients' files that exist, for the project in `here` and for the user.
pub fn find(here: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from(IN_PROJECT.map(|name| here.join(name)));
    if let Some(home) = std::env::home_dir() {
        files.extend(IN_HOME.map(|name| home.join(name)));
        files.extend(IN_CONFIG_FOLDER.map(|name| config_folder(&home).join(name)));
    }
    files.extend(std::env::var_os("CODEX_HOME").map(|home| Path::new(&home).join("config.toml")));
    let mut seen = std::collections::BTreeSet::new();
    files.retain(|file| file.is_file() && seen.insert(file.clone()));
    files
}

/// Editors allow comments and trailing commas in these files.
fn plain_json(file: &str) -> String {
    let comments = pattern(r#"("(?:[^"\\]|\\.)*")|//[^\n]*|/\*(?s:.*?)\*/"#);
    let commas = pattern(r#"("(?:[^"\\]|\\.)*")|,(\s*[}\]])"#);
    commas.replace_all(&comments.replace_all(file, "${1}"), "${1}${2}").into_owned()
}

/// The servers of a project's `.mcp.json` that its user has refused in Claude Code.
fn turned_off(project: &Path) -> Vec<String> {
    let listed = |name: &str| {
        let file = std::fs::read(project.join(".claude").join(name)).ok()?;
        let settings: Value = serde_json::from_slice(&file).ok()?;
        Vec::<String>::deserialize(settings.get("disabledMcpjsonServers")?).ok()
    };
    ["settings.json", "settings.local.json"].into_iter().filter_map(listed).flatten().collect()
}

/// People write numbers and switches where text is meant. Null means that it is not set.
fn as_text(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl ClientFile {
    /// `path` and `here`, the working folder, are absolute. `None` if it has no servers.
    pub fn parse(path: &Path, text: &str, here: &Path) -> Result<Option<Self>> {
        let text = text.trim_start_matches('\u{feff}');
        let mut settings: Value = match is_toml(path) {
            // The whole error would quote a line, which may hold a secret.
            true => toml::from_str(text).map_err(|error| {
                let before =
                    text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
                miette::miette!(
                    "it is not TOML: {} at line {}",
                    error.message(),
                    before.matches('\n').count() + 1
                )
            })?,
            false => serde_json::from_str(&plain_json(text))
                .into_diagnostic()
                .wrap_err("it is not JSON")?,
        };
        let mut folder = path.parent().unwrap_or(path);
        if [".vscode", ".cursor", ".codex", ".gemini"].iter().any(|name| folder.ends_with(name)) {
            folder = folder.parent().unwrap_or(folder);
        }
        let is_users = std::env::home_dir()
            .is_some_and(|home| folder == home || folder.starts_with(config_folder(&home)));
        let project = if is_users { here } else { folder };
        if path.ends_with(".claude.json") {
            // It also holds each project's history, which is none of this.
            let of_project = settings.get("projects").and_then(|all| all.get(here.to_str()?));
            let lists = [Some(&settings), of_project].into_iter().flatten();
            let servers = lists.filter_map(|it| it.get("mcpServers")?.as_object()).flatten();
            settings = json!({"mcpServers": Map::from_iter(servers.map(|(name, it)| (name.clone(), it.clone())))});
        }
        if path.ends_with(".mcp.json") {
            for name in turned_off(folder) {
                let entry = settings
                    .get_mut("mcpServers")
                    .and_then(|all| all.get_mut(&name)?.as_object_mut());
                entry.map(|entry| entry.insert("disabled".into(), true.into()));
            }
        }
        let is_list =
            |all: &Value| all.as_object().is_some_and(|all| all.values().any(Value::is_object));
        let Some(servers_at) =
            SERVERS_AT.into_iter().find(|at| settings.pointer(at).is_some_and(is_list))
        else {
            return Ok(None);
        };
        let spelling = match servers_at {
            "/mcp" => Spelling::Opencode,
            _ if is_toml(path) || path.ends_with("claude_desktop_config.json") => Spelling::None,
            _ if path.iter().any(|step| step == ".gemini") => Spelling::Gemini,
            _ => Spelling::Braces,
        };
        Ok(Some(Self {
            path: path.into(),
            project: project.into(),
            is_of_project: !is_users,
            settings,
            servers_at,
            spelling,
        }))
    }

    pub fn servers(&self) -> Map<String, Value> {
        self.settings
            .pointer(self.servers_at)
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default()
    }

    /// A file of this kind whose one server is `command`.
    pub fn entry_for(&self, command: &[String]) -> Result<String> {
        let entry = match (self.spelling, command) {
            (Spelling::Opencode, _) | (_, []) => json!({"type": "local", "command": command}),
            (_, [program, arguments @ ..]) => json!({"command": program, "args": arguments}),
        };
        let keys = self.servers_at.rsplit('/').filter(|key| !key.is_empty());
        let settings = keys.fold(json!({"tollhouse": entry}), |inner, key| json!({key: inner}));
        match is_toml(&self.path) {
            true => toml::to_string(&settings).into_diagnostic(),
            false => Ok(format!("{settings:#}\n")),
        }
    }

    pub fn has_variables(&self) -> bool {
        self.spelling != Spelling::None
    }

    /// Fills in the client's own variables, and spells the rest as `${NAME}`, `${NAME:-default}` or
    /// `${file:PATH}`.
    pub fn respell(&self, text: &str) -> String {
        let respelt =
            |found: &Captures| match (self.spelling, found.get(1), found.get(2), found.get(3)) {
                (Spelling::Opencode, _, Some(name), _)
                | (Spelling::Gemini, _, _, Some(name))
                | (Spelling::Braces | Spelling::Gemini, Some(name), ..) => {
                    self.variable(name.as_str())
                }
                _ => found.get_match().as_str().to_owned(),
            };
        VARIABLE.replace_all(text, respelt).into_owned()
    }

    fn variable(&self, reference: &str) -> String {
        let home = std::env::home_dir().unwrap_or_default();
        let named = reference.strip_prefix("env:").unwrap_or(reference);
        let (name, default) =
            named.split_once(":-").map_or((named, None), |(name, it)| (name, Some(it)));
        let path = match name.split_once(':').unwrap_or((name, "")) {
            ("workspaceFolder" | "workspaceRoot" | "CLAUDE_PROJECT_DIR" | "cwd" | "PWD", _) => {
                self.project.clone()
            }
            ("workspaceFolderBasename", _) => self.project.file_name().unwrap_or_default().into(),
            ("userHome" | "HOME", _) => home,
            ("pathSeparator" | "/", _) => "/".into(),
            ("file", file) => {
                let beside = self.path.parent().unwrap_or(&self.path);
                let file = file
                    .strip_prefix("~/")
                    .map_or_else(|| beside.join(file), |rest| home.join(rest));
                return format!("${{file:{}}}", file.display());
            }
            ("input", id) => return reference_to(id, self.default_of_input(id)),
            _ => return reference_to(name, default),
        };
        path.display().to_string()
    }

    fn default_of_input(&self, id: &str) -> Option<&str> {
        let inputs = ["/inputs", "/mcp/inputs"]
            .iter()
            .find_map(|at| self.settings.pointer(at)?.as_array())?;
        let input = inputs.iter().find(|input| input["id"] == id && input["password"] != true)?;
        input.get("default")?.as_str()
    }
}

fn reference_to(name: &str, default: Option<&str>) -> String {
    let default = default.map(|default| format!(":-{default}")).unwrap_or_default();
    format!("${{{}{default}}}", spelt(name, '_'))
}

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"))
}

impl Entry {
    pub fn is_disabled(&self) -> bool {
        self.disabled || self.enabled == Some(false)
    }

    /// Whether the client kept some of its tools from the model.
    pub fn limits_tools(&self) -> bool {
        let keys = ["enabled_tools", "disabled_tools", "includeTools", "excludeTools"];
        keys.iter().any(|key| {
            self.others.get(*key).and_then(Value::as_array).is_some_and(|it| !it.is_empty())
        })
    }

    pub fn command(&self) -> Vec<String> {
        let arguments = self.args.iter().flatten().filter_map(as_text);
        let words = match &self.command {
            Value::Array(words) => words.iter().filter_map(as_text).collect(),
            // Cursor takes a whole command line there.
            Value::String(line)
                if !Path::new(line).exists() && self.args.as_ref().is_none_or(Vec::is_empty) =>
            {
                shlex::split(line).unwrap_or_default()
            }
            program => Vec::from_iter(as_text(program)),
        };
        // With no program, its first argument would be taken for one.
        match words.first().is_some_and(|program: &String| !program.is_empty()) {
            true => words.into_iter().chain(arguments).collect(),
            false => Vec::new(),
        }
    }

    pub fn variables(&self, file: &ClientFile) -> BTreeMap<String, String> {
        let passed = self.env_vars.iter().filter_map(|it| it.get("name").unwrap_or(it).as_str());
        let passed = passed.map(|name| (name.to_owned(), reference_to(name, Some(""))));
        passed.chain(texts(self.env.as_ref(), file)).collect()
    }

    pub fn headers(&self, file: &ClientFile) -> BTreeMap<String, String> {
        let named = self
            .env_http_headers
            .iter()
            .map(|(header, name)| (header.clone(), reference_to(name, None)));
        let bearer = self.bearer_token_env_var.iter();
        let bearer = bearer
            .map(|name| ("Authorization".into(), format!("Bearer {}", reference_to(name, None))));
        named.chain(bearer).chain(texts(self.headers.as_ref(), file)).collect()
    }
}

fn texts(table: Option<&BTreeMap<String, Value>>, file: &ClientFile) -> Vec<(String, String)> {
    let text =
        |(name, value): (&String, &Value)| Some((name.clone(), file.respell(&as_text(value)?)));
    table.into_iter().flatten().filter_map(text).collect()
}
