//! Before a run: decides what its sandbox must lock, hide or cover with a copy.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::git::Linked;
use super::journal::PrivateConfig;
use super::survey::{Survey, top_protected};
use super::{Access, Mounted, Protection, Workspace, files, git_config, names};

impl Workspace {
    pub(super) fn protect(
        &mut self,
        access: &Access,
        tops: &[PathBuf],
        linked: Option<&Linked>,
    ) -> io::Result<Protection> {
        let mut survey = Survey::default();
        for (root, (_, tree)) in self.journal.roots.iter().zip(&self.before) {
            tree.iter().for_each(|tree| survey.add(root, tree, false));
        }
        let of_this_checkout =
            |it: &Path| linked.is_some_and(|linked| it == linked.own || it == linked.common);
        let git_folders = std::mem::take(&mut survey.git_folders);
        for git_folder in &git_folders {
            let beside = git_folder.parent().filter(|_| git_folder.ends_with(".git"));
            let checkout = if of_this_checkout(git_folder) {
                access.folder
            } else {
                beside.unwrap_or(git_folder)
            };
            survey.add_settings(git_folder, checkout, access.git_settings, &self.run.path)?;
        }
        // A hook may be a link to a script elsewhere.
        for path in survey.referenced.clone() {
            let trees = self.journal.roots.iter().zip(&self.before);
            let mut nodes = trees
                .filter_map(|(root, (_, tree))| tree.as_ref()?.at(path.strip_prefix(root).ok()?));
            nodes.next().into_iter().for_each(|node| survey.add(&path, node, true));
        }
        self.journal.endings.extend(survey.endings);
        let is_inside = |path: &PathBuf| {
            tops.iter().any(|top| path.starts_with(top))
                && !tops.iter().any(|top| top.starts_with(path))
        };
        let is_named = |path: &&PathBuf| {
            let name = path.file_name().unwrap_or_default();
            let inside = tops.iter().filter_map(|top| path.strip_prefix(top).ok());
            let mut steps = inside.flat_map(Path::iter).chain([name]);
            survey.referenced.contains(*path)
                || steps.any(|it| it == ".git" || names::is_protected(it))
        };
        let may_change =
            tops.iter().flat_map(|top| access.may_change.iter().map(|name| top.join(name)));
        self.journal.granted = access.granted.iter().filter(is_named).cloned().collect();
        let unlocked = Vec::from_iter(may_change.chain(self.journal.granted.iter().cloned()));
        self.journal.states.clone_from(&survey.states);
        self.journal.referenced = survey.referenced.into_iter().filter(is_inside).collect();
        let is_granted = |path: &Path| unlocked.iter().any(|it| path.starts_with(it));
        let is_real = |path: &PathBuf| path.canonicalize().is_ok_and(|real| real == *path);

        let hooks = linked.map(|linked| linked.common.join("hooks"));
        let locked = tops.iter().flat_map(|top| top_protected(top)).chain(hooks);
        // git would prune a worktree that it cannot see.
        let worktrees = git_folders.iter().filter(|it| is_unseen_worktree(it, &self.journal.roots));
        let locked = locked.chain(self.journal.referenced.iter().chain(worktrees).cloned());
        let mut locked = Vec::from_iter(locked.filter(|path| is_real(path) && !is_granted(path)));

        let copies = self.git_copies();
        std::fs::create_dir(&copies)?;
        let mut configs = Vec::new();
        let is_top = |folder: &Path| {
            of_this_checkout(folder) || tops.iter().any(|top| top.join(".git") == folder)
        };
        let own = git_folders
            .iter()
            .flat_map(|it| names::GIT_CONFIGS.map(|name| (it.join(name), is_top(it))));
        let included = BTreeSet::from_iter(survey.includes.into_iter().filter(is_inside));
        for (path, is_top) in own.chain(included.into_iter().map(|path| (path, false))) {
            let is_covered = path.to_str().is_some() && !is_granted(&path);
            let Some(text) = files::read_text(&path).ok().filter(|_| is_covered) else { continue };
            let shown = git_config::without_secrets(&text);
            let has_secrets = shown != text;
            // Without a mount in it, a nested repository can be moved and deleted.
            if is_top || has_secrets {
                locked.retain(|it| *it != path);
                std::fs::write(copies.join(configs.len().to_string()), &shown)?;
                configs.push(PrivateConfig { path, shown, has_secrets });
            }
        }
        self.journal.locked = locked.iter().cloned().map(Mounted::new).collect();
        let protection = Protection {
            hidden: survey.states,
            locked,
            git_configs: configs.iter().map(|it| it.path.clone()).collect(),
            git_copies: Some(copies),
            secret_files: configs
                .iter()
                .filter(|it| it.has_secrets)
                .map(|it| it.path.clone())
                .collect(),
            sockets: survey.sockets,
        };
        self.journal.git_configs = configs;
        Ok(protection)
    }
}

fn is_unseen_worktree(git_folder: &Path, roots: &[PathBuf]) -> bool {
    let is_worktree = git_folder.parent().is_some_and(|it| it.ends_with("worktrees"));
    let checkout = || {
        git_folder
            .join(files::read_text(&git_folder.join("gitdir")).ok()?.trim())
            .canonicalize()
            .ok()
    };
    is_worktree && checkout().is_some_and(|it| !roots.iter().any(|root| it.starts_with(root)))
}
