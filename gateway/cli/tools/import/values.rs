//! Puts a client's values in the config's words. A secret is left to the gateway's environment.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::spelt;
use crate::base::config::variable;
use crate::base::text::pattern;
use crate::secrets::looks_secret;
use crate::upstream::mcp::config::names_a_secret;

/// How the names of plain settings end. Any other variable is masked, in case it is a secret.
const SETTINGS: &str = "ACCOUNT BRANCH BUCKET CHANNEL CLUSTER CONTEXT DATABASE DIR DOMAIN EMAIL ENDPOINT \
    ENV ENVIRONMENT FILE FOLDER FORMAT HOME HOST HOSTNAME ID LANG LEVEL LOCALE LOCATION MODE MODEL NAME \
    NAMESPACE ORG OWNER PATH PORT PROFILE PROJECT REGION REPO ROOT SCHEMA STAGE TEAM TIMEOUT TIMEZONE TZ \
    USER USERNAME VERSION WORKSPACE ZONE";

static REFERENCE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{([^}]*?)(?::-([^}]*))?\}"));
static LONG_PART: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\w{20,}|(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"));
static BEARER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\bBearer ([\w.~+/=-]+)"));

/// One server's values.
pub struct Values<'a> {
    pub server: &'a str,
    pub notes: Vec<String>,
    /// The variables that hold just an API key, which a server only passes on.
    pub keys: BTreeSet<String>,
}

fn is_setting(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let last = name.rsplit('_').next().unwrap_or_default();
    let is_address = ["BASE_URL", "API_URL"].iter().any(|end| name.ends_with(end));
    (is_address || SETTINGS.split_whitespace().any(|word| word == last))
        && !name.split('_').any(|word| names_a_secret(word) || word == "SESSION")
        && !variable(&name).is_ok_and(|value| looks_secret(&value))
}

/// A switch or a file's path is no secret, even under a name such as `USE_AUTH` or `--ssh-key`.
pub fn is_secret(name: &str, value: &str) -> bool {
    let is_switch = ["", "true", "false", "0", "1"].contains(&value);
    let is_file = value.starts_with('/') && Path::new(value).exists();
    let name = name.to_ascii_uppercase();
    let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    let ends = ["PASSPHRASE", "CREDENTIALS", "CREDENTIAL", "KEYS", "SECRETS"];
    let is_named = names_a_secret(name) || ends.iter().any(|end| name.ends_with(end));
    looks_secret(value) || (is_named && !is_switch && !is_file)
}

/// Some services make the address itself the key.
pub fn has_random_part(path: &str) -> bool {
    let is_mixed = |part: &str| {
        part.contains(|c: char| c.is_ascii_digit())
            && part.contains(|c: char| c.is_ascii_alphabetic())
    };
    LONG_PART.find_iter(path).any(|part| is_mixed(part.as_str()))
}

/// A password or a secret may be used to sign, for which a placeholder would not do.
fn is_api_key(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    ["TOKEN", "KEY", "PAT"].iter().any(|end| name.ends_with(end))
        && !["SECRET", "PRIVATE", "SIGNING", "AWS"].iter().any(|word| name.contains(word))
}

fn has_variable(text: &str) -> bool {
    REFERENCE.is_match(text)
}

fn parts<'t>(found: &Captures<'t>) -> (&'t str, Option<&'t str>) {
    (found.get(1).map_or("", |it| it.as_str()), found.get(2).map(|it| it.as_str()))
}

/// The text with its plain settings filled in. `None` if it has any other variable.
pub fn settled(text: &str) -> Option<String> {
    let filled = REFERENCE.replace_all(text, |found: &Captures| {
        let (name, default) = parts(found);
        let value = match variable(name) {
            Ok(value) => Some(value).filter(|value| {
                is_setting(name) || value.starts_with('/') && !names_a_secret(name)
            }),
            Err(_) => default
                .filter(|it| !is_secret(name, it) && !names_a_secret(name))
                .map(str::to_owned),
        };
        value.unwrap_or_else(|| found.get_match().as_str().into())
    });
    (!has_variable(&filled)).then(|| filled.into_owned())
}

impl Values<'_> {
    /// Gives a literal secret a variable of its own. `label` is what the client's file calls it.
    fn hide(&mut self, label: &str, value: &str) -> String {
        let name = spelt(&format!("{}_{}", self.server, label.trim_start_matches('-')), '_')
            .to_ascii_uppercase();
        let token = BEARER.captures(value).and_then(|found| found.get(1));
        // Of `Bearer TOKEN`, or of JSON with that in it, only the token is the secret.
        let around = token.and_then(|it| Some((value.get(..it.start())?, value.get(it.end()..)?)));
        let around = around.filter(|(before, after)| {
            let rest = format!("{before}{after}")
                .replace("Bearer ", "")
                .to_lowercase()
                .replace("authorization", "");
            !looks_secret(&rest) && !has_variable(&rest) && !rest.contains("auth")
        });
        let what = if around.is_some() {
            "the token after `Bearer` in"
        } else {
            "what the client's file has for"
        };
        self.notes.push(format!("Set {name} in the gateway's environment to {what} {label}."));
        let is_one_word = !value.contains(|c: char| c.is_whitespace() || "{}:".contains(c));
        if around.is_some() || is_one_word && is_api_key(label) {
            self.keys.insert(name.clone());
        }
        let (before, after) = around.unwrap_or_default();
        format!("{before}${{{name}}}{after}")
    }

    /// A value for `env`. With `is_server` false it is for a credential, which takes no default.
    pub fn template(&mut self, label: &str, value: &str, is_server: bool) -> String {
        let literal = REFERENCE.replace_all(value, "/");
        let has_literal_secret = match has_variable(value) {
            true => {
                let beside = REFERENCE.replace_all(value, "");
                let is_part =
                    beside.len() > 3 && !beside.contains([' ', '/']) && is_secret(label, &beside);
                is_part || looks_secret(&literal.replace("Bearer /", "/").replace("Basic /", "/"))
            }
            false => is_secret(label, value),
        };
        if has_literal_secret {
            return self.hide(label, value);
        }
        let respell = |found: &Captures| {
            let (name, default) = parts(found);
            if name.starts_with("file:") {
                return format!("${{{name}}}");
            }
            let is_plain = is_server && is_setting(name) && !names_a_secret(label);
            let default =
                default.filter(|it| is_server && !is_secret(label, it) && !is_secret(name, it));
            if default.is_none() && variable(name).is_err() {
                self.notes
                    .push(format!("Set {name} in the gateway's environment, for {}.", self.server));
            }
            if is_server && !is_plain && !is_secret(label, "text") && !is_secret(name, "text") {
                self.notes.push(format!(
                    "{name} is taken for a secret, so calls that hold its value are refused. If it is none, write ${{setting:{name}}}."
                ));
            }
            if !is_plain && (is_api_key(label) || value.contains("Bearer $")) {
                self.keys.insert(name.into());
            }
            let default = default.map(|default| format!(":-{default}")).unwrap_or_default();
            format!("${{{}{name}{default}}}", if is_plain { "setting:" } else { "" })
        };
        REFERENCE.replace_all(value, respell).into_owned()
    }

    /// The words of a command. Without `has_variables`, a `${NAME}` in one is the server's business.
    pub fn command(&mut self, words: &[String], has_variables: bool) -> Vec<String> {
        let mut written = Vec::new();
        let mut flag = None;
        for (number, word) in words.iter().enumerate() {
            let own = word.split_once('=').filter(|(name, _)| !name.contains([' ', '/', ':']));
            let unnamed = format!("argument {number}");
            let (start, label, value) = match (own, flag.take()) {
                (Some((name, value)), _) => (format!("{name}="), name, value),
                (None, Some(flag)) if !word.starts_with('-') => {
                    (String::new(), flag, word.as_str())
                }
                (None, _) => (String::new(), unnamed.as_str(), word.as_str()),
            };
            if own.is_none() && word.starts_with('-') && !word.starts_with("--no-") {
                flag = Some(word.as_str());
            }
            let plain = if has_variables { settled(value) } else { Some(value.into()) };
            let value = match plain {
                Some(value) if !is_secret(label, &value) => value,
                Some(value) => self.hide(label, &value).replace("${", "${env:"),
                None => self.template(label, value, true).replace("${", "${env:"),
            };
            written.push(start + &value);
        }
        written
    }
}
