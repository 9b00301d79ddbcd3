//! A profile's variables and files, with one run's values filled in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, WrapErr};
use regex::{Captures, Regex};
use serde_json::Value;

use super::{Files, Profile};
use crate::model::run::ProfileUse;
use crate::net::mcp::protocol::merged_path;

#[derive(Default)]
pub struct Applied {
    pub variables: BTreeMap<String, String>,
    /// By their path in the home folder.
    pub files: BTreeMap<PathBuf, String>,
}

struct Filler {
    place: Regex,
    values: BTreeMap<String, String>,
}

impl Applied {
    /// Later profiles win. `gateway` is its URL inside the sandbox.
    pub fn of(
        profiles: &[&Profile],
        used: &ProfileUse,
        folder: &Path,
        gateway: &str,
        searches_tools: bool,
    ) -> Result<Self> {
        let mut filler = Filler {
            place: Regex::new(r"\{(\w+)\}").into_diagnostic()?,
            values: used.values.clone(),
        };
        filler.values.insert("folder".into(), folder.to_string_lossy().into());
        filler.values.insert("gateway".into(), gateway.into());
        filler.values.insert("mcp".into(), [gateway, merged_path(searches_tools)].concat());
        let mut variables = BTreeMap::new();
        let mut files = BTreeMap::new();
        for profile in profiles {
            let sign_ins = profile.sign_in.iter().filter(|it| used.sign_ins.contains(&it.name));
            let parts = sign_ins.map(|it| (&it.env, &it.files));
            for (env, own_files) in [(&profile.env, &profile.files)].into_iter().chain(parts) {
                variables
                    .extend(env.iter().map(|(name, value)| (name.clone(), filler.text(value))));
                filler.add(own_files, &mut files);
            }
            if !used.servers.is_empty() {
                filler.add(&profile.mcp_files, &mut files);
            }
        }
        let files =
            files.into_iter().map(|(path, value)| Ok((path.clone(), written(&path, value)?)));
        Ok(Self { variables, files: files.collect::<Result<_>>()? })
    }
}

impl Filler {
    /// Braces that name no value stay as they are.
    fn text(&self, text: &str) -> String {
        let filled = |found: &Captures| {
            let (whole, [name]) = found.extract();
            self.values.get(name).map_or(whole, String::as_str).to_owned()
        };
        self.place.replace_all(text, filled).into_owned()
    }

    fn add(&self, more: &Files, files: &mut BTreeMap<PathBuf, Value>) {
        for (path, value) in more {
            self.merge(value, files.entry(path.0.clone()).or_default());
        }
    }

    /// Tables are joined, and lists are added to.
    fn merge(&self, from: &Value, into: &mut Value) {
        match (from, &mut *into) {
            (Value::Object(members), Value::Object(known)) => {
                for (key, value) in members {
                    self.merge(value, known.entry(self.text(key)).or_insert(Value::Null));
                }
            }
            (Value::Array(items), Value::Array(known)) => {
                for item in items {
                    self.merge(item, known.push_mut(Value::Null));
                }
            }
            (Value::Object(_) | Value::Array(_), _) => {
                *into = if from.is_object() {
                    Value::Object(Default::default())
                } else {
                    Value::Array(Vec::new())
                };
                self.merge(from, into);
            }
            (Value::String(text), _) => *into = self.text(text).into(),
            _ => *into = from.clone(),
        }
    }
}

/// JSON is YAML too.
fn written(path: &Path, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        _ if path.extension().is_some_and(|it| it == "toml") => toml::to_string(&value)
            .into_diagnostic()
            .wrap_err_with(|| format!("cannot write {}", path.display())),
        _ => Ok(format!("{value:#}\n")),
    }
}
