//! Everything that a decision depends on, read from disk and stored under its hash.

use std::collections::BTreeMap;
use std::path::Path;

use miette::{Result, miette};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::effects::{EffectEntry, Effects};
use super::packs::{PackFile, PackSettings};
use super::rule::{Validator, with_deep_stack};
use crate::base::config::ConfigFile;
use crate::base::limits::Limits;

/// Folders within folders. It also ends a loop of symbolic links.
const MAX_DEPTH: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// By their path within the policies folder.
    pub files: BTreeMap<String, String>,
    pub settings: Settings,
}

/// What deciding takes from the config.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub effects: Vec<EffectEntry>,
    /// The most bytes that a body may decode to.
    pub body: usize,
    pub json_depth: u32,
    /// Those with a credential or in `egress.reach`, as a list would have them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub private_hosts: Vec<String>,
}

/// What a file in the policies folder is, by its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FileKind<'a> {
    Cedar,
    Effects,
    Pins { server: &'a str },
    List,
    Tests,
    Other,
}

/// The folder, within the policies folder, of a candidate that runs beside the live rules.
pub const SHADOW: &str = "shadow/";

impl<'a> FileKind<'a> {
    pub fn of(path: &'a str) -> Self {
        let path = path.strip_prefix(SHADOW).unwrap_or(path);
        let lower = path.to_ascii_lowercase();
        let server = path.strip_prefix("tools/").and_then(|name| name.strip_suffix(".json"));
        match server {
            Some(server) => Self::Pins { server },
            None if lower.ends_with(".cedar") => Self::Cedar,
            None if lower.ends_with("effects.toml") => Self::Effects,
            None if lower.ends_with("tests.toml") => Self::Tests,
            None if lower.starts_with("lists/") && lower.ends_with(".txt") => Self::List,
            None => Self::Other,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(Vec::new(), &Limits::default())
    }
}

impl Settings {
    pub fn new(effects: Vec<EffectEntry>, limits: &Limits) -> Self {
        Self {
            effects,
            body: limits.body.0,
            json_depth: limits.json_depth.get(),
            private_hosts: Vec::new(),
        }
    }
}

impl Snapshot {
    pub fn read(folder: &Path, settings: Settings, packs: &PackSettings) -> Result<Self> {
        let files = read_files(folder, |kind| !matches!(kind, FileKind::Tests | FileKind::Other))?;
        let with_settings = |(path, text): (String, String)| {
            let text = packs.apply(&path, text)?;
            Ok((path, text))
        };
        Ok(Self { files: files.into_iter().map(with_settings).collect::<Result<_>>()?, settings })
    }

    /// The stored form.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// The hex SHA-256 of [`Self::to_bytes`].
    pub fn hash(&self) -> String {
        hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &self.to_bytes()))
    }

    /// The name and the text of each file of rules or effects, apart from a candidate's.
    pub fn editable_files(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_editable =
            |path: &str| matches!(FileKind::of(path), FileKind::Cedar | FileKind::Effects);
        let is_candidate = self
            .files
            .keys()
            .all(|it| it.starts_with(SHADOW) || FileKind::of(it) != FileKind::Cedar);
        let files = self.files.iter().map(|(path, text)| (path.as_str(), text.as_str()));
        files.filter(move |(path, _)| {
            is_editable(path) && (is_candidate || !path.starts_with(SHADOW))
        })
    }

    pub fn has_lists(&self) -> bool {
        self.files.keys().any(|path| FileKind::of(path) == FileKind::List)
    }

    pub fn without_lists(mut self) -> Self {
        self.files.retain(|path, _| FileKind::of(path) != FileKind::List);
        self
    }

    /// The candidate: its Cedar files in place of all the live ones, and its other files on top.
    pub(super) fn shadow(&self) -> Option<Self> {
        let is_cedar = |path: &str| FileKind::of(path) == FileKind::Cedar;
        self.files.keys().find(|path| path.starts_with(SHADOW) && is_cedar(path))?;
        let mut candidate = self.clone();
        candidate.files.retain(|path, _| match path.starts_with(SHADOW) {
            true => true,
            false => !is_cedar(path) && !self.files.contains_key(&format!("{SHADOW}{path}")),
        });
        Some(candidate)
    }
}

/// The config may hold secrets and is not in the snapshot, so its lines are pointed at here.
pub fn check_effects(entries: &[Spanned<EffectEntry>], config: &ConfigFile) -> Result<()> {
    with_deep_stack(|| {
        let mut effects = Effects::default();
        let mut validator = Validator::default();
        entries.iter().try_for_each(|entry| {
            let added = effects.add(entry.get_ref(), String::new(), &mut validator);
            added.map_err(|mistake| config.error(entry.span(), mistake.message, mistake.remedy))
        })
    })?
}

/// With today's text for each unedited copy of a pack's file.
pub(super) fn read_files(
    folder: &Path,
    wanted: impl Fn(FileKind) -> bool,
) -> Result<BTreeMap<String, String>> {
    let mut files = read_unchanged(folder, wanted)?;
    for text in files.values_mut() {
        if let Some(today) = PackFile::for_unedited(text) {
            *text = today.text.into();
        }
    }
    Ok(files)
}

pub(super) fn read_unchanged(
    folder: &Path,
    wanted: impl Fn(FileKind) -> bool,
) -> Result<BTreeMap<String, String>> {
    let paths = list(folder)?.into_iter().filter(|path| wanted(FileKind::of(path)));
    let files = paths.map(|path| {
        let file = folder.join(&path);
        // Reading a pipe would never end.
        miette::ensure!(
            file.is_file() || !file.exists(),
            "{} is not a regular file",
            file.display()
        );
        let text = std::fs::read_to_string(&file).map_err(|error| {
            let help = "Make it readable, and save it as UTF-8.";
            miette!(help = help, "cannot read {}: {error}", file.display())
        })?;
        Ok((path, text.trim_start_matches('\u{feff}').to_owned()))
    });
    files.collect()
}

/// The files at any depth. Hidden ones are editors' drafts, or a mounted volume's own copies.
pub(super) fn list(folder: &Path) -> Result<Vec<String>> {
    let mut files = Vec::new();
    let mut open = vec![String::new()];
    while let Some(prefix) = open.pop() {
        let unreadable = |error: std::io::Error| {
            let help = "`tollhouse init` writes the folder, and `policies` in the config names it.";
            miette!(help = help, "cannot read {}: {error}", folder.join(&prefix).display())
        };
        if prefix.matches('/').count() > MAX_DEPTH {
            return Err(unreadable(std::io::Error::other("folders are nested too deeply")));
        }
        for entry in std::fs::read_dir(folder.join(&prefix)).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            match entry.file_name().to_string_lossy() {
                name if name.starts_with('.') => {}
                name if entry.path().is_dir() => open.push(format!("{prefix}{name}/")),
                name => files.push(format!("{prefix}{name}")),
            }
        }
    }
    files.sort();
    Ok(files)
}
