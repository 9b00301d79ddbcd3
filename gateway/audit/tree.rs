//! The Merkle tree of RFC 6962, kept as the roots of its full subtrees.

use std::collections::{BTreeSet, HashMap};

use sha2::{Digest, Sha256};

pub type Hash = [u8; 32];

/// A tree that grows to the right, in memory that follows the logarithm of its size.
#[derive(Debug, Default, Clone)]
pub struct Tree {
    /// Full subtrees, largest first.
    peaks: Vec<Subtree>,
}

/// `size` leaves from `start` on. The size is a power of two that divides the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Subtree {
    pub start: u64,
    pub size: u64,
    pub hash: Hash,
}

/// A [`Tree`] that keeps the nodes that prove some of its leaves.
#[derive(Default)]
pub struct Prover {
    tree: Tree,
    wanted: BTreeSet<u64>,
    nodes: HashMap<(u64, u64), Hash>,
}

pub fn sha256(parts: &[&[u8]]) -> Hash {
    let mut hash = Sha256::new();
    parts.iter().for_each(|part| hash.update(part));
    hash.finalize().into()
}

fn node(left: &Hash, right: &Hash) -> Hash {
    sha256(&[&[1], left, right])
}

fn fold(peaks: &[Subtree]) -> Option<Hash> {
    peaks.iter().rev().map(|peak| peak.hash).reduce(|right, left| node(&left, &right))
}

impl Subtree {
    pub fn leaf(index: u64, data: &[u8]) -> Self {
        Self { start: index, size: 1, hash: sha256(&[&[0], data]) }
    }

    pub fn end(&self) -> u64 {
        self.start + self.size
    }

    /// The parent of the two, if they have the same one.
    pub fn join(&self, right: &Self) -> Option<Self> {
        let size = self.size * 2;
        (self.size == right.size && self.end() == right.start && self.start.is_multiple_of(size))
            .then(|| Self { start: self.start, size, hash: node(&self.hash, &right.hash) })
    }
}

impl Tree {
    pub fn size(&self) -> u64 {
        self.peaks.last().map_or(0, Subtree::end)
    }

    /// Adds the subtree that starts where the tree ends.
    pub fn push(&mut self, next: Subtree) {
        self.push_watching(next, |_, _| ());
    }

    fn push_watching(&mut self, mut next: Subtree, mut joined: impl FnMut(Subtree, Subtree)) {
        while let Some(&left) = self.peaks.last()
            && let Some(parent) = left.join(&next)
        {
            joined(left, next);
            self.peaks.pop();
            next = parent;
        }
        self.peaks.push(next);
    }

    pub fn root(&self) -> Hash {
        fold(&self.peaks).unwrap_or_else(|| sha256(&[]))
    }
}

impl Prover {
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Like [`Self::push`], for a leaf that [`Self::proof`] will be asked about.
    pub fn push_wanted(&mut self, leaf: Subtree) {
        self.wanted.insert(leaf.start);
        self.push(leaf);
    }

    /// Like [`Tree::push`].
    pub fn push(&mut self, next: Subtree) {
        self.tree.push_watching(next, |left, right| {
            for (side, sibling) in [(left, right), (right, left)] {
                if self.wanted.range(side.start..side.end()).next().is_some() {
                    self.nodes.insert((sibling.start, sibling.size), sibling.hash);
                }
            }
        });
    }

    pub fn wanted(&self) -> impl Iterator<Item = u64> {
        self.wanted.iter().copied()
    }

    /// The inclusion proof of a wanted leaf, from the leaf upward.
    pub fn proof(&self, index: u64) -> Option<Vec<Hash>> {
        let peaks = &self.tree.peaks;
        let (left, rest) = peaks.split_at(peaks.iter().position(|peak| index < peak.end())?);
        let (own, right) = rest.split_first()?;
        let sibling = |level: u32| self.nodes.get(&((index >> level ^ 1) << level, 1 << level));
        let mut proof: Vec<Hash> =
            (0..own.size.ilog2()).map(|level| sibling(level).copied()).collect::<Option<_>>()?;
        proof.extend(fold(right));
        proof.extend(left.iter().rev().map(|peak| peak.hash));
        Some(proof)
    }
}

/// The root that `proof` leads to from a leaf, in a tree of `size` leaves.
pub fn root_from(leaf: &Subtree, size: u64, proof: &[Hash]) -> Option<Hash> {
    let mut index = leaf.start;
    let mut last = size.checked_sub(1).filter(|l| leaf.start <= *l)?;
    let mut hash = leaf.hash;
    let mut proof = proof.iter();
    while last > 0 {
        if index % 2 == 1 {
            hash = node(proof.next()?, &hash);
        } else if index < last {
            hash = node(&hash, proof.next()?);
        }
        index /= 2;
        last /= 2;
    }
    proof.next().is_none().then_some(hash)
}
