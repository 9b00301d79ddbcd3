//! The variables in a stdio server's `command` and `env`, and which of them are secrets.

use std::path::PathBuf;

use secrecy::{ExposeSecret, SecretString};

use super::ServerConfig;
use super::config::names_a_secret;
use crate::base::config::{ConfigFile, Template, variable};
use crate::sandbox::ServerProgram;
use crate::secrets::{self, ServerKey, placeholder};

/// A plain `${NAME}` in a command is left to the shell that the command may start.
pub const IN_COMMAND: &str = "${env:";
/// Masking a switch such as `true` would garble every result.
const SHORTEST_SECRET: usize = 8;
const CODE_PATHS: [&str; 2] = ["PYTHONPATH", "NODE_PATH"];

/// Fills in one server's variables, and notes what must not reach an agent.
pub(super) struct Filler<'a> {
    config: &'a ConfigFile,
    /// The variables that the server gets a placeholder for.
    keys: &'a [String],
    secrets: Vec<SecretString>,
}

impl<'a> Filler<'a> {
    pub fn new(server: &'a ServerConfig, config: &'a ConfigFile) -> Self {
        let keys = server.grants().map_or(&[][..], |grants| &grants.keys);
        Self { config, keys, secrets: Vec::new() }
    }

    /// For what stands between `${` and `}`.
    fn value(&mut self, reference: &str) -> Result<String, String> {
        if reference.starts_with("file:") {
            let read =
                secrets::expand(&format!("${{{reference}}}").into(), self.config.folder())?.text;
            self.secrets.push(read.clone());
            return Ok(read.expose_secret().into());
        }
        let setting = reference.strip_prefix("setting:");
        let named = setting.unwrap_or(reference);
        let (name, default) =
            named.split_once(":-").map_or((named, None), |(name, it)| (name, Some(it)));
        let value = match (variable(name), default) {
            (Err(_), Some(default)) => return Ok(default.into()),
            (value, _) => value?,
        };
        let is_key = self.keys.iter().any(|key| key == name);
        // `${HOME}` and its like appear in honest calls and results.
        let is_plain =
            value.starts_with('/') || setting.is_some() && !secrets::looks_secret(&value);
        if is_key || !is_plain || names_a_secret(name) {
            self.secrets.push(value.as_str().into());
        }
        Ok(if is_key { placeholder(name, &value) } else { value })
    }

    pub fn variable(&mut self, name: &str, template: &Template) -> Result<SecretString, String> {
        let value = template.expand_with(|reference| self.value(reference))?;
        // A placeholder is there to be sent.
        if names_a_secret(name) && !secrets::has_placeholder(value.expose_secret()) {
            self.secrets.push(value.clone());
        }
        Ok(value)
    }

    pub fn word(&mut self, word: &str) -> Result<String, String> {
        let mut parts = word.split(IN_COMMAND);
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (reference, rest) = part.split_once('}').ok_or("a ${env: has no closing }")?;
            filled += &self.value(reference)?;
            filled += rest;
        }
        Ok(filled)
    }
}

impl ServerConfig {
    /// The values in a stdio server's command and environment that must not reach an agent.
    pub fn secrets(&self, config: &ConfigFile) -> Vec<SecretString> {
        let mut filler = Filler::new(self, config);
        // One that is not set stops the server's start, with its place in the config.
        self.env.iter().for_each(|(name, it)| drop(filler.variable(name, it.get_ref())));
        self.command.iter().flatten().for_each(|word| drop(filler.word(word)));
        let passed = self.grants().into_iter().flat_map(|grants| &grants.env);
        let passed =
            passed.filter(|name| names_a_secret(name)).filter_map(|name| variable(name).ok());
        let mut secrets = filler.secrets;
        secrets.extend(passed.map(Into::into));
        secrets.retain(|secret| secret.expose_secret().len() >= SHORTEST_SECRET);
        secrets
    }

    pub fn keys(&self, server: &str) -> Vec<ServerKey> {
        let key = |name: &String| {
            Some(ServerKey {
                server: server.into(),
                variable: name.clone(),
                value: variable(name).ok()?.into(),
            })
        };
        self.grants().into_iter().flat_map(|grants| &grants.keys).filter_map(key).collect()
    }

    /// The files that its secrets are read from, which no sandbox may see.
    pub fn secret_files(&self, config: &ConfigFile) -> Vec<PathBuf> {
        let named = self.env.values().flat_map(|it| secrets::files_in(it.get_ref()));
        let in_command =
            self.command.iter().flatten().flat_map(|word| word.split(IN_COMMAND).skip(1));
        let in_command =
            in_command.filter_map(|it| Some(it.strip_prefix("file:")?.split_once('}')?.0.into()));
        let named = named.chain(in_command);
        let of_sign_in = self.oauth.iter().flat_map(|oauth| oauth.files(config));
        named.map(|file| config.folder().join(file)).chain(of_sign_in).collect()
    }

    /// What other sandboxes must know of it.
    pub fn program(&self, name: &str, config: &ConfigFile) -> ServerProgram {
        let folder = self.folder(config);
        let mut filler = Filler::new(self, config);
        let lists = CODE_PATHS
            .iter()
            .filter_map(|name| filler.variable(name, self.env.get(*name)?.get_ref()).ok());
        let lists = Vec::from_iter(lists);
        let code_folders =
            lists.iter().flat_map(|list| std::env::split_paths(list.expose_secret()));
        let words =
            self.command.iter().flatten().map(|word| filler.word(word).unwrap_or(word.clone()));
        // A variable may be set for the gateway, and not for the command that asks.
        let may_be_secret = |(name, template): (&String, &toml::Spanned<Template>)| {
            let refuse = |it: &str| {
                if it.starts_with("setting:") || it == "HOME" {
                    Ok(String::new())
                } else {
                    Err(it.into())
                }
            };
            names_a_secret(name) || template.get_ref().expand_with(refuse).is_err()
        };
        ServerProgram {
            name: name.into(),
            command: words.collect(),
            code_folders: code_folders.map(|it| folder.join(it)).collect(),
            has_secrets: self.env.iter().any(may_be_secret)
                || self.command.iter().flatten().any(|word| word.contains(IN_COMMAND))
                || self.grants().is_some_and(|grants| !grants.env.is_empty()),
            grants: self.grants().cloned(),
            folder,
        }
    }
}
