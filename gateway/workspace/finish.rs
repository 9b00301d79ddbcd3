//! The end of a run: what it changed, and what must be taken back.

use std::io;
use std::path::{Path, PathBuf};

use super::cache::Cache;
use super::changes::{Changes, MAX_TOTAL_DIFF_BYTES, shown};
use super::files::read_text;
use super::journal::make_folder;
use super::scan::{MAX_DEPTH, When};
use super::tree::Node;
use super::undo::Undo;
use super::{Workspace, scan, trust};
use crate::base::text::count;
use crate::model::run::{FileChange, FileSummary, RunEnding, RunReport};

/// One record's share of a run's changes.
const FILES_PER_RECORD: usize = 1000;
const DIFF_BYTES_PER_RECORD: usize = 1 << 20;
/// How many files and notes the account names.
const MAX_LISTED: usize = 10;

#[derive(Default)]
struct Findings {
    files: Vec<FileChange>,
    undone: Vec<String>,
    notes: Vec<String>,
}

impl Workspace {
    /// Makes the folders safe to open, and gives what is to be recorded. No process of the
    /// sandbox may be left.
    pub fn finish(&mut self, ending: RunEnding) -> io::Result<Vec<RunReport>> {
        if let Some(unsent) = self.journal.unsent.take() {
            return Ok(unsent);
        }
        let mut before = std::mem::take(&mut self.before);
        for (number, root) in self.journal.roots.iter().enumerate().skip(before.len()) {
            before.push((Cache::of(root)?, Node::load(&self.tree_file(number))));
        }
        let kept = make_folder("")?.join("untrusted").join(&self.journal.owner.actor);
        let mut findings = Findings::default();
        for (root, (cache, before)) in self.journal.roots.iter().zip(before) {
            self.finish_root(root, cache, before.as_ref(), &kept, &mut findings)?;
        }
        let config = self.journal.owner.config.canonicalize().ok();
        let mut hidden = self.journal.hidden.iter().filter(|it| Some(&it.path) == config.as_ref());
        if let Some(config) = hidden.find(|it| !it.is_intact() && self.is_writable(&it.path)) {
            trust::doubt(&config.path)?;
        }
        for cgroup in &self.journal.owner.cgroups {
            // It is gone already if the machine was restarted.
            let _ = std::fs::remove_dir(cgroup);
        }
        Ok(findings.into_reports(ending, &kept))
    }

    /// Keeps what the gateway could not be told, for a later run to deliver.
    pub fn postpone(mut self, unsent: Vec<RunReport>) -> io::Result<()> {
        self.journal.unsent = Some(unsent);
        self.journal.write(&self.run)
    }

    fn is_writable(&self, path: &Path) -> bool {
        self.journal.roots.iter().any(|root| path.starts_with(root))
    }

    fn finish_root(
        &self,
        root: &Path,
        cache: Cache,
        before: Option<&Node>,
        kept: &Path,
        findings: &mut Findings,
    ) -> io::Result<()> {
        let journal = &self.journal;
        let after = scan(When::AfterRun, journal, root, &cache, before);
        // What changed under a lock that held was changed from outside.
        let locked = journal.locked.iter().filter(|it| it.is_intact()).map(|it| it.path.clone());
        let locked = Vec::from_iter(locked);
        let exempt = [&*locked, &journal.granted].concat();
        let (copies, drafts) = (&cache.copies, &self.run.path);
        let (undone, notes) = Default::default();
        let mut undo = Undo { journal, copies, exempt: &exempt, kept, drafts, undone, notes };
        after.iter().for_each(|after| undo.check(root, before, after));
        let configs = journal.git_configs.iter().enumerate();
        for (number, config) in configs.filter(|(_, config)| config.path.starts_with(root)) {
            let copy = read_text(&self.git_copies().join(number.to_string()));
            let Some(edited) = copy.ok().filter(|edited| *edited != config.shown) else { continue };
            let merged = read_text(&config.path)
                .and_then(|real| undo.merge_settings(&config.path, &real, &config.shown, &edited));
            if let Err(error) = merged {
                let path = shown(&config.path, &journal.folder);
                undo.notes.push(format!("No change was kept in {path}: {error}."));
            }
        }
        findings.undone.append(&mut undo.undone);
        findings.notes.append(&mut undo.notes);

        let mut changes = Changes::between(root, before, after.as_ref());
        let is_outside_change = |path: &PathBuf| {
            let under = |paths: &[PathBuf]| paths.iter().any(|it| path.starts_with(it));
            under(&locked) && !under(&journal.granted)
        };
        changes.files.retain(|change| !is_outside_change(&change.path));
        let mut room = MAX_TOTAL_DIFF_BYTES;
        for change in &changes.files {
            if change.after.is_some() && change.path.ends_with(trust::CONFIG_NAME) {
                trust::doubt(&change.path)?;
            }
            findings.files.push(change.describe(&journal.folder, copies, &mut room));
        }
        findings.notes.extend(changes.unread.iter().map(|path| {
            let path = shown(path, &journal.folder);
            format!(
                "Not looked at, since it is unreadable or over {MAX_DEPTH} folders deep: {path}"
            )
        }));
        // The cache only saves time, so a full disk must not keep the run from its record.
        if let Some(after) = after.as_ref().filter(|after| Some(*after) != before) {
            let _ = after.save(&cache.tree_file()).and_then(|()| cache.copies.keep_only(after));
        }
        Ok(())
    }
}

impl Findings {
    fn into_reports(self, ending: RunEnding, kept: &Path) -> Vec<RunReport> {
        let Self { mut files, undone, mut notes } = self;
        if notes.len() > MAX_LISTED {
            let more = notes.split_off(MAX_LISTED).len();
            notes.push(format!("There are {} like these.", count(more, "more note")));
        }
        if !undone.is_empty() {
            let mut names = Vec::from_iter(undone.iter().take(MAX_LISTED).cloned());
            names.extend(
                (undone.len() > MAX_LISTED).then(|| format!("{} more", undone.len() - MAX_LISTED)),
            );
            notes.push(format!(
                "Taken back, since opening the folder could run them: {}.",
                names.join(", ")
            ));
            notes.push(format!("The run's versions are in {}.", kept.display()));
        }
        files.sort_by_key(|file| file.ignored);
        let count = files.partition_point(|file| !file.ignored);
        let first = files.iter().take(count.min(MAX_LISTED));
        let first = first.map(|file| FileChange { diff: None, ..file.clone() }).collect();
        let summary = FileSummary {
            count: count as u64,
            first,
            ignored: (files.len() - count) as u64,
            notes,
        };
        let mut reports = Vec::new();
        let mut files = files.into_iter().peekable();
        while files.peek().is_some() {
            let mut bytes = 0;
            let next = || {
                let file = files.next_if(|_| bytes < DIFF_BYTES_PER_RECORD)?;
                bytes += file.diff.as_ref().map_or(0, String::len);
                Some(file)
            };
            reports
                .push(RunReport::Files(std::iter::from_fn(next).take(FILES_PER_RECORD).collect()));
        }
        reports.push(RunReport::End(ending, summary));
        reports
    }
}
