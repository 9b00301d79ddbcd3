//! What protected files are put back to.
//!
//! That is how they stood before a run, unless another run was open there, which may have planted
//! them. A run then takes over the other's baseline, and if they are alike, the last to end puts things back.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::journal::{Journal, open_runs};
use super::tree::{Folder, Node};

/// One root of a run that is still open.
pub struct Earlier {
    pub root: PathBuf,
    tree: Node,
    pub journal: Arc<Journal>,
}

pub fn before_file(run: &Path, root: usize) -> PathBuf {
    run.join(format!("before-{root}"))
}

/// It exists only if it differs from [`before_file`].
pub fn baseline_file(run: &Path, root: usize) -> PathBuf {
    run.join(format!("baseline-{root}"))
}

/// Whether `other` lies in one of `roots`, or holds one.
pub fn overlaps(roots: &[PathBuf], other: &Path) -> bool {
    roots.iter().any(|it| it.starts_with(other) || other.starts_with(it))
}

/// Those that overlap one of `roots`.
pub fn earlier_runs(roots: &[PathBuf]) -> Vec<Earlier> {
    let mut found = Vec::new();
    for (folder, journal) in open_runs() {
        let journal = Arc::new(journal);
        for (number, root) in journal.roots.iter().enumerate().filter(|(_, it)| overlaps(roots, it))
        {
            let tree = Node::load(&baseline_file(&folder, number))
                .or_else(|| Node::load(&before_file(&folder, number)));
            found.extend(tree.map(|tree| Earlier {
                root: root.clone(),
                tree,
                journal: journal.clone(),
            }));
        }
    }
    found
}

/// `before`, with the oldest run's view of each part. `None` if no earlier run overlaps it.
pub fn inherit(root: &Path, before: &Node, earlier: &mut [Earlier]) -> Option<Node> {
    earlier.sort_by_key(|it| std::cmp::Reverse(it.journal.began));
    let mut baseline = None;
    for other in earlier {
        if let Ok(inner) = root.strip_prefix(&other.root) {
            // A folder that the other run made has no file that a person put there.
            baseline = Some(
                other.tree.at(inner).cloned().unwrap_or_else(|| Node::Folder(Folder::default())),
            );
        } else if let Ok(inner) = other.root.strip_prefix(root)
            && let Some(part) = baseline.get_or_insert_with(|| before.clone()).at_mut(inner)
        {
            *part = other.tree.clone();
        }
    }
    baseline
}
