//! The head of one log, and the writes that advance it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::checkpoint::Signer;
use super::chunks::Chunk;
use super::keyring::{EncryptionContext, Keyring};
use super::packing::Draft;
use super::quota::StorageQuota;
use super::record::Tags;
use super::snapshots::RecentRules;
use super::tree::{Hash, Subtree, Tree};
use crate::base::random::random_id;
use crate::keys::{Root, State};
use crate::model::{Checkpoint, now};
use crate::store::Schema;
use crate::store::log::{self, LogRow, Row};
use crate::store::{self, Connection};

/// How many records are indexed by actor at once. Calls wait for that.
const INDEX_MERGE_RECORDS: usize = 16_384;

/// What every log of one process shares.
pub struct Context {
    pub state: State,
    pub rules: RecentRules,
    pub quota: StorageQuota,
    pub key_lifetime: Duration,
}

/// A log is in the store only once its first commit is, so failed attempts leave nothing behind.
pub struct Head {
    pub id: String,
    tree: Tree,
    epoch: i64,
    keys: Option<EpochKeys>,
    unindexed: usize,
}

/// What a writer may rely on until its log's epoch changes, at an erasure or a rotation.
struct EpochKeys {
    root: Arc<Root>,
    tags: Tags,
    signer: Signer,
    keyring: Keyring,
    /// The hashes of the rules that the store is known to have whole.
    stored_rules: HashSet<String>,
    /// By actor. Content from before then may have waited through the erasure.
    erased_at: HashMap<String, i64>,
}

impl EpochKeys {
    async fn load(state: &State, db: &mut Connection) -> store::Result<Self> {
        let root = state.keys.confirm(db, state.store.dialect()).await?;
        let signer = Signer::current(db, &root).await?;
        let (keyring, stored_rules) = Default::default();
        let erased_at = match state.schema {
            Schema::Current => log::recent_erasures(db).await?.into_iter().collect(),
            _ => HashMap::new(),
        };
        Ok(Self { tags: Tags::new(&root), root, signer, keyring, stored_rules, erased_at })
    }

    fn is_erased(&self, actor: &str, time: i64) -> bool {
        self.erased_at.get(actor).is_some_and(|erased| time <= *erased)
    }
}

impl Head {
    pub fn new() -> Self {
        // Ids sort by age, which puts records of the same millisecond in a sensible order.
        let id = format!("{:011x}{}", now().as_millisecond(), random_id::<6>());
        Self { id, tree: Tree::default(), epoch: 0, keys: None, unindexed: 0 }
    }

    pub fn size(&self) -> u64 {
        self.tree.size()
    }

    /// Writes `drafts` with a signed checkpoint over them, and gives the bytes stored by actor.
    ///
    /// Unless the transaction then commits, this head must be dropped.
    pub async fn write<'a>(
        &mut self,
        context: &Context,
        db: &mut Connection,
        drafts: &[&'a Draft],
    ) -> store::Result<Vec<(&'a str, usize)>> {
        let store = &context.state.store;
        let from = self.size().cast_signed();
        let (mut rows, hashes): (Vec<_>, Vec<_>) =
            drafts.iter().map(|draft| self.add_leaf(draft)).unzip();

        let keys = self.advance(context, db, from, drafts).await?;
        for hash in drafts.iter().filter_map(|draft| draft.snapshot.as_ref()) {
            if !keys.stored_rules.contains(hash) {
                context.rules.store(db, store.dialect(), &keys.root, hash).await?;
                keys.stored_rules.insert(hash.clone());
            }
        }
        for (row, hash) in rows.iter_mut().zip(&hashes) {
            row.tag = keys.tags.record(&row.log, hash);
        }

        let mut sealing = EncryptionContext::new(&keys.root, context.key_lifetime);
        let mut charges = Vec::with_capacity(rows.len());
        for ((row, draft), hash) in rows.iter_mut().zip(drafts).zip(&hashes) {
            let Some(packed) = &draft.packed else { continue };
            let actor = draft.actor().unwrap_or_default();
            if keys.is_erased(actor, row.time) {
                row.content = Some(keys.tags.erased(&row.log, hash));
                continue;
            }
            let (content, bytes) = keys.keyring.seal(&mut sealing, actor, row.time, packed)?;
            row.content = Some(content);
            charges.push((actor, bytes));
        }
        sealing.store(db, store.dialect()).await?;
        log::insert_records(db, store.dialect(), rows).await?;
        let has_heartbeat = drafts.iter().any(|draft| draft.is_heartbeat);
        self.unindexed += drafts.len();
        // A heartbeat also indexes what commands and crashed gateways have left.
        if self.unindexed >= INDEX_MERGE_RECORDS || has_heartbeat {
            log::merge_actor_index(db, store.dialect()).await?;
            self.unindexed = 0;
        }
        Ok(charges)
    }

    /// Writes chunks that a later record will name, and gives the bytes stored.
    pub async fn write_chunks(
        &mut self,
        context: &Context,
        db: &mut Connection,
        actor: &str,
        time: i64,
        chunks: &[Chunk],
    ) -> store::Result<usize> {
        let keys = self.advance(context, db, self.size().cast_signed(), &[]).await?;
        if keys.is_erased(actor, time) {
            return Ok(0);
        }
        let mut sealing = EncryptionContext::new(&keys.root, context.key_lifetime);
        let bytes = keys.keyring.seal_ahead(&mut sealing, actor, chunks)?;
        sealing.store(db, context.state.store.dialect()).await.map(|()| bytes)
    }

    /// Stores the checkpoint, and gives keys that no erasure or rotation has overtaken.
    async fn advance(
        &mut self,
        context: &Context,
        db: &mut Connection,
        from: i64,
        drafts: &[&Draft],
    ) -> store::Result<&mut EpochKeys> {
        let mut keys = match self.keys.take() {
            Some(keys) => keys,
            None => EpochKeys::load(&context.state, db).await?,
        };
        let epoch = log::advance(db, from, &self.log_row(&keys.signer, drafts)).await?;
        if epoch != self.epoch {
            self.epoch = epoch;
            keys = EpochKeys::load(&context.state, db).await?;
            let resigned = self.log_row(&keys.signer, drafts);
            log::advance(db, resigned.size, &resigned).await?;
        }
        Ok(self.keys.insert(keys))
    }

    /// Adds a leaf to the tree, and gives its hash and its row, which lacks the tag and content.
    fn add_leaf(&mut self, draft: &Draft) -> (Row, Hash) {
        let seq = self.size();
        let leaf = draft.leaf.at(&self.id, seq);
        let hashed = Subtree::leaf(seq, &leaf);
        self.tree.push(hashed);
        let row = Row {
            log: self.id.clone(),
            seq: seq.cast_signed(),
            time: draft.time,
            actor: draft.actor().map(Into::into),
            leaf,
            tag: Vec::new(),
            content: None,
        };
        (row, hashed.hash)
    }

    fn log_row(&self, signer: &Signer, drafts: &[&Draft]) -> LogRow {
        let sealed = drafts.last().is_some_and(|last| last.is_seal);
        let at = Checkpoint { log: self.id.clone(), size: self.size(), root: self.tree.root() };
        let checkpoint = signer.note(&at.text());
        LogRow { id: at.log, size: at.size.cast_signed(), checkpoint, sealed }
    }
}
