//! Before a run: what in its folders must be locked, watched, or shown without its secrets.

use std::collections::BTreeSet;
use std::io;
use std::path::{Component, Path, PathBuf};

use super::files::read_text;
use super::git::{self, ConfigDraft, Settings};
use super::names::{self, GIT_CONFIGS};
use super::tree::Node;

/// How far `include.path` is followed, as by git.
const MAX_INCLUDES: usize = 10;

#[derive(Default)]
pub struct Survey {
    pub git_folders: Vec<PathBuf>,
    pub sockets: Vec<PathBuf>,
    /// What git's settings and protected links lead to, whether or not it exists.
    pub referenced: BTreeSet<PathBuf>,
    /// The relative ones among those, since any folder can be made a checkout's top.
    pub endings: BTreeSet<PathBuf>,
    /// The files that repositories' configs include.
    pub includes: Vec<PathBuf>,
    pub states: Vec<PathBuf>,
}

/// The protected files at the top of a writable folder. They are read-only inside.
pub fn top_protected(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| names::is_protected(&entry.file_name()));
    let git = folder.join(".git");
    let of_git = if git.is_dir() { git.join("hooks") } else { git };
    let all = named.map(|entry| entry.path()).chain([of_git]);
    // A link cannot be locked, and what it leads to is `referenced`.
    all.filter(|path| path.canonicalize().is_ok_and(|real| real == *path)).collect()
}

impl Survey {
    pub fn add(&mut self, path: &Path, node: &Node, is_protected: bool) {
        let folder = match node {
            Node::Socket => return self.sockets.push(path.into()),
            Node::State => return self.states.push(path.into()),
            Node::Link(target) if is_protected => {
                return self.refer(path.parent(), target.as_ref());
            }
            Node::Folder(folder) => folder,
            _ => return,
        };
        let is_git = folder.is_git_folder();
        if is_git {
            self.git_folders.push(path.into());
        }
        for (name, node) in folder.entries.iter().filter(|(_, node)| node.as_file().is_none()) {
            let controls_git = is_git && names::GIT_CONTROLS.iter().any(|it| name == it);
            self.add(
                &path.join(name),
                node,
                is_protected || controls_git || names::is_protected(name),
            );
        }
    }

    /// Adds what a repository's settings name. `checkout` is where its relative paths start.
    pub fn add_settings(
        &mut self,
        git_folder: &Path,
        checkout: &Path,
        user: &Settings,
        drafts: &Path,
    ) -> io::Result<()> {
        self.add_programs(user, checkout);
        let mut files = Vec::from(GIT_CONFIGS.map(|name| (git_folder.join(name), 0)));
        // Whatever their conditions are, they may hold here.
        let conditional =
            user.iter().filter(|(key, _)| key.starts_with("includeif.") && key.ends_with(".path"));
        files.extend(
            conditional
                .map(|(_, path)| (resolved(std::env::home_dir().as_deref(), path.as_ref()), 1)),
        );
        while let Some((file, depth)) = files.pop() {
            let text = file.canonicalize().and_then(|file| read_text(&file)).unwrap_or_default();
            let lower = text.to_ascii_lowercase();
            if !["hookspath", "fsmonitor", "include"].iter().any(|word| lower.contains(word)) {
                continue;
            }
            // git runs nothing in a repository whose config it cannot read.
            let settings = ConfigDraft::new(&text, drafts)?.settings().unwrap_or_default();
            self.add_programs(&settings, checkout);
            for (key, path) in settings.iter().filter(|_| depth < MAX_INCLUDES) {
                if key.starts_with("include") && key.ends_with(".path") {
                    self.refer(file.parent(), path.as_ref());
                    let included = resolved(file.parent(), path.as_ref());
                    self.includes.extend(included.canonicalize());
                    files.push((included, depth + 1));
                }
            }
        }
        Ok(())
    }

    fn add_programs(&mut self, settings: &Settings, checkout: &Path) {
        let hooks = git::last(settings, "core.hookspath");
        let monitor = git::last(settings, "core.fsmonitor").filter(|it| it.contains('/'));
        for path in hooks.into_iter().chain(monitor) {
            self.refer(Some(checkout), path.as_ref());
            let steps =
                Path::new(path).components().filter(|it| matches!(it, Component::Normal(_)));
            let ending = PathBuf::from_iter(steps);
            if !path.starts_with(['/', '~']) && ending.file_name().is_some() {
                self.endings.insert(ending);
            }
        }
    }

    /// Both as it is written and as links resolve it now.
    fn refer(&mut self, from: Option<&Path>, path: &Path) {
        let path = resolved(from, path);
        let mut written = PathBuf::new();
        for step in path.components() {
            match step {
                Component::ParentDir => drop(written.pop()),
                step => written.push(step),
            }
        }
        let both = [written].into_iter().chain(path.canonicalize());
        self.referenced.extend(both.filter(|path| path.to_str().is_some()));
    }
}

fn resolved(from: Option<&Path>, path: &Path) -> PathBuf {
    match path.strip_prefix("~").ok().zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => from.unwrap_or(path).join(path),
    }
}
