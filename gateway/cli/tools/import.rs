//! Moves the servers in a client's `mcpServers` file behind the gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use miette::{IntoDiagnostic, Result, WrapErr, bail};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value, json};
use toml::{Table, Value as Toml};
use url::Url;

use crate::base::text;
use crate::upstream::mcp::config::{is_own_header, names_a_secret};

/// `${NAME}`, as clients spell it: perhaps after `env:` or `input:`, perhaps with a default.
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\$\{(?:env:|input:)?([^}:]*)[^}]*\}"));

/// Text that holds a credential, whatever it is called.
static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"(?i:://[^/@\s]*:[^/@\s]+@|\b(?:bearer|basic) \S"#,
        r#"|(?:key|token|secret|password|passwd|pwd|authorization)["']?\s*[=:]\s*[^\s/])"#,
        r"|\b(?:gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|AKIA|eyJ)[\w-]{16,}",
    ))
});

#[expect(clippy::expect_used, reason = "the patterns are fixed")]
fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Editors allow comments and trailing commas in these files.
fn plain_json(file: &str) -> String {
    const STRING: &str = r#"("(?:[^"\\]|\\.)*")"#;
    let comments = pattern(&[STRING, r"|//[^\n]*|/\*(?s:.*?)\*/"].concat());
    let commas = pattern(&[STRING, r"|,(\s*[}\]])"].concat());
    let file = comments.replace_all(file.trim_start_matches('\u{feff}'), "${1}");
    commas.replace_all(&file, "${1}${2}").into_owned()
}

/// A switch or a file's path is no secret, even under a name such as `USE_AUTH` or `--ssh-key`.
fn is_secret(name: &str, value: &str) -> bool {
    let is_switch = ["", "true", "false", "0", "1"].contains(&value);
    let is_file = value.starts_with('/') && Path::new(value).exists();
    CREDENTIAL.is_match(value) || (names_a_secret(name) && !is_switch && !is_file)
}

fn has_secret(command: &[String]) -> bool {
    let takes = |(flag, value): (&String, &String)| {
        let is_option = flag.starts_with('-') && !flag.starts_with("--no-") && !flag.contains('=');
        is_option && !value.starts_with('-') && is_secret(flag, value)
    };
    let holds = |word: &String| {
        CREDENTIAL.is_match(word)
            || word.split_once('=').is_some_and(|(name, value)| is_secret(name, value))
    };
    command.iter().any(holds) || command.iter().zip(command.iter().skip(1)).any(takes)
}

pub struct Imported {
    /// Sections to append to `tollhouse.toml`. They hold no credential.
    pub toml: String,
    /// The client's file, with each imported server replaced by `tollhouse stdio`.
    pub client: String,
    /// The new sections' names.
    pub servers: Vec<String>,
    /// What the operator must know or do, as sentences that are safe for a terminal.
    pub notes: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(rename = "type", alias = "transport")]
    kind: String,
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, Value>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: BTreeMap<String, String>,
    disabled: bool,
    cwd: Option<String>,
    #[serde(rename = "envFile")]
    env_file: Option<String>,
}

/// `file` is the text of the client's file at `from`, `program` is `tollhouse` itself, and `config`
/// is its config. The paths are absolute.
pub fn import(
    file: &str,
    from: &Path,
    program: &Path,
    config: &Path,
    agent: &str,
) -> Result<Imported> {
    let mut project = from.parent().unwrap_or(from);
    if project.ends_with(".vscode") || project.ends_with(".cursor") {
        project = project.parent().unwrap_or(project);
    }
    let parsed = serde_json::from_str::<Value>(&plain_json(file));
    let mut client = parsed.into_diagnostic().wrap_err("the client's file is not JSON")?;
    let key = if client.get("mcpServers").is_some() { "mcpServers" } else { "servers" };
    let Some(entries) =
        client.get_mut(key).and_then(Value::as_object_mut).filter(|all| !all.is_empty())
    else {
        bail!("the client's file has no servers under `mcpServers` or `servers`");
    };
    let mut toml = String::new();
    let mut names = BTreeSet::new();
    let mut notes = Vec::new();
    for (title, entry) in entries {
        let base: String = spelt(title, '-').chars().take(60).collect();
        let numbered = (2..).map(|number| format!("{base}-{number}"));
        let mut candidates = [base.clone()].into_iter().chain(numbered);
        let name =
            candidates.find(|name| !name.is_empty() && !names.contains(name)).unwrap_or_default();
        let mut section = Section { name: &name, project, notes: Vec::new() };
        match Entry::deserialize(&*entry).map_err(|e| e.to_string()).and_then(|e| section.write(e))
        {
            Ok(written) => {
                toml += &format!("\n{written}");
                notes.append(&mut section.notes);
                let program = program.to_string_lossy();
                let config = config.to_string_lossy();
                let args = json!(["--config", config, "stdio", name, "--agent", agent]);
                *entry = json!({"command": program, "args": args});
                names.insert(name);
            }
            Err(why) => {
                notes.push(format!("{title} is left as it was, and is not governed: {why}."))
            }
        }
    }
    let notes = notes.iter().map(|note| text::line(note).into_owned()).collect();
    Ok(Imported {
        toml,
        client: format!("{client:#}\n"),
        servers: names.into_iter().collect(),
        notes,
    })
}

/// `text` with `filler` for each character that a name cannot hold.
fn spelt(text: &str, filler: char) -> String {
    text.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { filler }).collect()
}

struct Section<'a> {
    name: &'a str,
    /// Where the client would have started the server.
    project: &'a Path,
    notes: Vec<String>,
}

impl Section<'_> {
    fn write(&mut self, entry: Entry) -> Result<String, String> {
        let name = self.name;
        match (&entry.command, &entry.url) {
            _ if entry.disabled => Err("it is disabled".into()),
            _ if entry.kind == "sse" => Err("it uses the deprecated SSE transport".into()),
            _ if entry.cwd.is_some() || entry.env_file.is_some() => {
                Err("the gateway has no `cwd` or `envFile`".into())
            }
            (Some(program), None) => {
                let command: Vec<_> = [program].into_iter().chain(&entry.args).cloned().collect();
                if command.iter().any(|word| VARIABLE.is_match(word)) {
                    return Err(
                        "its command has a variable, which only the client can fill in".into()
                    );
                }
                if Path::new(program).ends_with("tollhouse") {
                    return Err("it already runs tollhouse".into());
                }
                if has_secret(&command) {
                    return Err("its arguments hold a credential, which would be written to the \
                                config; move that to `env` and import it again"
                        .into());
                }
                let command = command.into_iter().map(|word| self.anchored(word));
                let command = command.collect::<Result<Vec<String>, String>>()?;
                let env = entry.env.iter().map(|(key, value)| {
                    let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                    (key.clone(), Toml::from(self.template(key, &value)))
                });
                let env: Table = env.collect();
                let env = if env.is_empty() {
                    String::new()
                } else {
                    format!("env = {}\n", Toml::from(env))
                };
                self.notes.push(format!("{name} runs unconfined, as it did under the client."));
                Ok(format!(
                    "[mcp.{name}]\ncommand = {}\n{env}sandbox = false\n",
                    Toml::from(command)
                ))
            }
            (None, Some(url)) => self.remote(url, &entry.headers),
            _ => Err("it needs either `command` or `url`".into()),
        }
    }

    /// The gateway starts a server in another folder, so a relative path must become absolute.
    fn anchored(&mut self, word: String) -> Result<String, String> {
        if word.starts_with(['/', '-']) || !word.contains(['/', '.']) {
            return Ok(word);
        }
        // Links are kept, since a virtual environment's Python is one.
        match std::path::absolute(self.project.join(&word)) {
            Ok(path) if path.exists() => {
                let name = self.name;
                let path = path.display().to_string();
                self.notes.push(format!("For {name}, {word} was taken to mean {path}."));
                Ok(path)
            }
            _ if word.starts_with("./") || word.starts_with("../") => {
                Err(format!("{word} is not in {}; give its full path", self.project.display()))
            }
            _ => Ok(word),
        }
    }

    fn remote(&mut self, url: &str, headers: &BTreeMap<String, String>) -> Result<String, String> {
        let plain = |url: &Url| url.scheme().starts_with("http") && !url.authority().contains('@');
        let parsed = Url::parse(url).ok().filter(|parsed| plain(parsed) && !VARIABLE.is_match(url));
        let url = parsed.ok_or("its URL is not plain HTTP or HTTPS")?;
        if url.query_pairs().any(|(key, value)| is_secret(&key, &value)) {
            return Err("its URL holds a credential, which would be written to the config".into());
        }
        let mut toml = format!("[mcp.{}]\nurl = {}\n", self.name, Toml::from(url.as_str()));
        let port = url.port_or_known_default().unwrap_or_default();
        let host = format!("{}:{port}", url.host_str().unwrap_or_default());
        let mut plain = Table::new();
        let mut secret = Vec::new();
        for (header, value) in headers.iter().filter(|(header, _)| !is_own_header(header)) {
            if names_a_secret(header) || CREDENTIAL.is_match(value) || VARIABLE.is_match(value) {
                secret.push((header, value));
            } else {
                plain.insert(header.clone(), Toml::from(value.as_str()));
            }
        }
        if !plain.is_empty() {
            toml += &format!("headers = {}\n", Toml::from(plain));
        }
        for (header, value) in secret {
            let value = self.template(header, value);
            let [host, path, header, value] = [&host, url.path(), header, &value].map(Toml::from);
            toml += &format!(
                "\n[[credential]]\nhost = {host}\npath = {path}\nheader = {header}\nvalue = {value}\n"
            );
        }
        Ok(toml)
    }

    /// The value as the config spells it. A secret is left to the gateway's environment.
    fn template(&mut self, key: &str, value: &str) -> String {
        let name = self.name;
        if VARIABLE.is_match(value) {
            let respell = |found: &regex::Captures| {
                let variable = spelt(found.get(1).map_or("", |name| name.as_str()), '_');
                self.notes
                    .push(format!("Set {variable} in the gateway's environment, for {name}."));
                format!("${{{variable}}}")
            };
            return VARIABLE.replace_all(value, respell).into_owned();
        }
        if !is_secret(key, value) {
            return value.to_owned();
        }
        let variable = spelt(&format!("{name}_{key}"), '_').to_ascii_uppercase();
        let scheme = if value.starts_with("Bearer ") { "Bearer " } else { "" };
        let without = if scheme.is_empty() { "" } else { ", without `Bearer`" };
        self.notes.push(format!(
            "Set {variable} in the gateway's environment to what the client's file has for {key}{without}."
        ));
        format!("{scheme}${{{variable}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::Config;

    fn imported(file: &Value) -> Imported {
        let saved = format!("\u{feff}{file:#}").replace('\n', "\r\n");
        import_from(&saved, Path::new("/absent/mcp.json"))
    }

    fn import_from(file: &str, from: &Path) -> Imported {
        import(file, from, Path::new("/bin/tollhouse"), Path::new("/etc/t.toml"), "desktop")
            .unwrap()
    }

    #[test]
    fn a_plain_header_is_no_secret() {
        let headers = json!({"Content-Type": "application/json", "X-MCP-Readonly": "true"});
        let file = json!({"servers": {"a": {"url": "https://a.test/mcp", "headers": headers}}});
        let Imported { toml, .. } = imported(&file);
        let config = Config::parse("t.toml".into(), toml).unwrap();
        assert!(config.credential.is_empty());
        let expected = BTreeMap::from([("X-MCP-Readonly".to_owned(), "true".to_owned())]);
        assert_eq!(config.mcp["a"].get_ref().headers, expected);
    }

    #[test]
    fn a_secret_under_any_name_stays_out_of_the_config() {
        let env = json!({
            "DB_PWD": "s3cret",
            "OPENAPI_MCP_HEADERS": r#"{"X-Id": "s3cret"}"#,
            "OPTIONS": "user=a password=s3cret",
            "USE_AUTH": "true",
        });
        let Imported { toml, servers, notes, .. } = imported(&json!({"mcpServers": {
            "env": {"command": "x", "args": ["--no-auth", "serve", "@scope/pkg@1.0"], "env": env},
            "url": {"command": "x", "args": ["postgresql://u:s3cret@db/a"]},
            "flag": {"command": "x", "args": ["--api-key", "s3cret"]},
            "joined": {"command": "x", "args": ["--pat=s3cret"]},
            "header": {"command": "x", "args": ["--header", "Authorization: Bearer s3cret"]},
        }}));
        assert_eq!(servers, ["env"]);
        assert!(
            toml.contains("\"true\"") && !format!("{toml}{notes:?}").contains("s3cret"),
            "{toml}"
        );
        assert_eq!(notes.iter().filter(|note| note.contains("hold a credential")).count(), 4);
    }

    #[test]
    fn comments_are_skipped_and_relative_paths_keep_their_meaning() {
        let project = tempfile::tempdir().unwrap();
        std::fs::write(project.path().join("server.js"), "").unwrap();
        let file = r#"{"servers": { // The project's own.
            "here": {"command": "node", /* "x" */ "args": ["./server.js", "a//b,]",],},
            "lost": {"command": "node", "args": ["./absent.js"]},
        }}"#;
        let Imported { toml, servers, .. } =
            import_from(file, &project.path().join(".vscode/mcp.json"));
        assert_eq!(servers, ["here"]);
        let script = project.path().join("server.js");
        let config = Config::parse("t.toml".into(), toml).unwrap();
        let command = config.mcp["here"].get_ref().command().unwrap();
        assert_eq!(command, ["node", script.to_str().unwrap(), "a//b,]"]);
    }

    #[test]
    fn servers_move_to_the_config_and_their_secrets_do_not() {
        let env = json!({"API_KEY": "s3cret", "DB": "postgres://u:s3cret@db", "N": 1, "H": "${env:HOME}"});
        let Imported { toml, client, servers, notes } = imported(
            &json!({"theme": "dark", "mcpServers": {
                "my files": {"command": "npx", "args": ["a\"\\\n]"], "env": env},
                "my.files": {"type": "http", "url": "https://a.test/mcp", "headers": {"Authorization": "Bearer s3cret"}},
            }}),
        );
        assert_eq!(servers, ["my-files", "my-files-2"]);
        let config = Config::parse("t.toml".into(), toml.clone()).unwrap();
        assert_eq!(config.mcp["my-files"].get_ref().command().unwrap(), ["npx", "a\"\\\n]"]);
        for kept in
            ["\"${MY_FILES_API_KEY}\"", "\"${HOME}\"", "\"Bearer ${MY_FILES_2_AUTHORIZATION}\""]
        {
            assert!(toml.contains(kept), "{toml}");
        }
        assert!(!format!("{toml}{client}{notes:?}").contains("s3cret"));
        let client: Value = serde_json::from_str(&client).unwrap();
        assert_eq!(client["theme"], "dark");
        assert_eq!(client["mcpServers"]["my files"]["args"][3], "my-files");
    }

    #[test]
    fn what_cannot_move_stays_and_is_named() {
        let file = json!({"servers": {
            "old": {"type": "sse", "url": "https://a.test/sse"},
            "off": {"command": "x", "disabled": true},
            "odd": {"command": ["x"]},
            "keyed": {"url": "https://a.test/mcp?api_key=s3cret"},
        }});
        let Imported { toml, client, notes, .. } = imported(&file);
        assert_eq!((toml.as_str(), serde_json::from_str(&client).ok()), ("", Some(file)));
        assert_eq!(notes.iter().filter(|note| note.contains("is not governed")).count(), 4);
    }
}
