//! The folders that a run may write: read before it, and compared and made safe after it.
//!
//! A journal on disk lets another process finish a run whose own was killed.

mod cache;
mod changes;
mod copies;
mod files;
mod finish;
pub mod git;
mod git_config;
mod journal;
mod names;
mod scan;
mod survey;
mod tree;
pub mod trust;
mod undo;

use std::io;
use std::path::{Path, PathBuf};

use cache::Cache;
use git::Linked;
use journal::{Journal, PrivateConfig, RunFolder};
pub use journal::{Mounted, Owner, user_folder};
use scan::{Scan, When};
use survey::Survey;
pub use survey::top_protected;
use tree::Node;

/// Where a run may write. All paths are absolute, with no links in them.
pub struct Access<'a> {
    pub folder: &'a Path,
    /// The `write` list of its agent.
    pub granted: &'a [PathBuf],
    /// What its sandbox does not see.
    pub hidden: &'a [PathBuf],
    pub git_settings: &'a git::Settings,
}

/// What a sandbox must do for the folders to stay safe.
#[derive(Default)]
pub struct Protection {
    pub locked: Vec<PathBuf>,
    /// Each of these files is to be a link to its namesake, by number, in `git_copies`.
    pub git_configs: Vec<PathBuf>,
    pub git_copies: Option<PathBuf>,
    /// The run must end if one of these is replaced from outside.
    pub secret_files: Vec<PathBuf>,
    pub sockets: Vec<PathBuf>,
}

pub struct Workspace {
    run: RunFolder,
    journal: Journal,
    /// Each root as it was before the run. Empty in a process that did not start the run.
    before: Vec<(Cache, Option<Node>)>,
}

fn now() -> i64 {
    i64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(i64::MAX)
}

fn scan(
    when: When,
    journal: &Journal,
    root: &Path,
    cache: &Cache,
    earlier: Option<&Node>,
) -> Option<Node> {
    let hidden = Vec::from_iter(journal.hidden.iter().map(|it| it.path.clone()));
    Scan { when, copies: &cache.copies, hidden: &hidden, began: now() }.read(root, earlier)
}

impl Workspace {
    /// Reads the folders. Nothing is owed until [`Self::begin`].
    pub fn open(access: &Access) -> io::Result<(Self, Protection)> {
        let run = RunFolder::create()?;
        let linked = Linked::to(access.folder);
        let mut roots = vec![access.folder.to_owned()];
        roots.extend(access.granted.iter().chain(linked.iter().map(|it| &it.common)).cloned());
        let tops = roots.clone();
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        let journal = Journal {
            folder: access.folder.into(),
            hidden: access.hidden.iter().cloned().map(Mounted::new).collect(),
            roots,
            ..Journal::default()
        };
        let mut workspace = Self { run, journal, before: Vec::new() };
        workspace.read_roots()?;
        let protection = workspace.protect(access, &tops, linked.as_ref())?;
        Ok((workspace, protection))
    }

    fn read_roots(&mut self) -> io::Result<()> {
        for (number, root) in self.journal.roots.iter().enumerate() {
            let cache = Cache::of(root)?;
            // A link keeps this tree, even if another run then replaces the cache's.
            let own = self.tree_file(number);
            let cached =
                std::fs::hard_link(cache.tree_file(), &own).ok().and_then(|()| Node::load(&own));
            let tree = scan(When::BeforeRun, &self.journal, root, &cache, cached.as_ref());
            if let Some(tree) = tree.as_ref().filter(|_| tree != cached) {
                tree.save(&own)?;
                cache.adopt(&own)?;
            }
            self.before.push((cache, tree));
        }
        Ok(())
    }

    fn tree_file(&self, root: usize) -> PathBuf {
        self.run.path.join(format!("before-{root}"))
    }

    fn git_copies(&self) -> PathBuf {
        self.run.path.join("git")
    }

    fn protect(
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
        self.journal.granted = access.granted.iter().filter(is_named).cloned().collect();
        self.journal.referenced = survey.referenced.into_iter().filter(is_inside).collect();
        let is_granted = |path: &Path| self.journal.granted.iter().any(|it| path.starts_with(it));
        let is_real = |path: &PathBuf| path.canonicalize().is_ok_and(|real| real == *path);

        let hooks = linked.map(|linked| linked.common.join("hooks"));
        let locked = tops.iter().flat_map(|top| top_protected(top)).chain(hooks);
        let locked = locked.chain(self.journal.referenced.iter().cloned());
        let locked = Vec::from_iter(locked.filter(|path| is_real(path) && !is_granted(path)));
        self.journal.locked = locked.iter().cloned().map(Mounted::new).collect();

        let copies = self.git_copies();
        std::fs::create_dir(&copies)?;
        let mut configs = Vec::new();
        for git_folder in git_folders.iter().filter(|it| it.to_str().is_some()) {
            let is_top = of_this_checkout(git_folder)
                || tops.iter().any(|top| top.join(".git") == *git_folder);
            for path in names::GIT_CONFIGS.map(|name| git_folder.join(name)) {
                let Some(text) = files::read_text(&path).ok().filter(|_| !is_granted(&path)) else {
                    continue;
                };
                let shown = git_config::without_secrets(&text);
                let has_secrets = shown != text;
                // Without a mount in it, a nested repository can be moved and deleted.
                if is_top || has_secrets {
                    std::fs::write(copies.join(configs.len().to_string()), &shown)?;
                    configs.push(PrivateConfig { path, shown, has_secrets });
                }
            }
        }
        let protection = Protection {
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

    /// All that the run may write.
    pub fn roots(&self) -> &[PathBuf] {
        &self.journal.roots
    }

    /// From here on the run must be finished, by this process or another.
    pub fn begin(&mut self, owner: Owner) -> io::Result<()> {
        self.journal.owner = owner;
        self.journal.began = now();
        self.journal.write(&self.run)
    }

    pub fn owner(&self) -> &Owner {
        &self.journal.owner
    }

    /// What [`Self::take_over`] takes.
    pub fn name(&self) -> &Path {
        &self.run.path
    }

    /// Waits until no other process answers for a run. `None` if it has been finished.
    pub fn take_over(name: PathBuf) -> Option<Self> {
        Self::resume(RunFolder::wait_for(name).ok()?)
    }

    /// The runs that were left unfinished, as by a loss of power.
    pub fn abandoned() -> io::Result<Vec<Self>> {
        Ok(RunFolder::abandoned()?.into_iter().filter_map(Self::resume).collect())
    }

    fn resume(run: RunFolder) -> Option<Self> {
        match Journal::read(&run.path) {
            Ok(journal) => Some(Self { run, journal, before: Vec::new() }),
            // Its command never started.
            Err(error) if error.kind() == io::ErrorKind::NotFound => run.remove().ok().and(None),
            Err(_) => None,
        }
    }

    /// Forgets a run that is on the record, or whose command never started.
    pub fn close(self) -> io::Result<()> {
        self.run.remove()
    }
}
