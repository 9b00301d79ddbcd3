//! Reads records, content and rules, and checks each against what binds it.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;

use super::checkpoint::{PublicKey, Signer};
use super::keyring::{Decrypted, Decryptor};
use super::packing;
use super::record::Tags;
use super::snapshots::StoredRules;
use super::tree::{Hash, Subtree};
use crate::base::heavy;
use crate::keys::{Root, State};
use crate::model::{Content, Record, RecordId};
use crate::policy::{Rules, Snapshot};
use crate::store::log::{Lent, Row, SortKey, Source};
use crate::store::{Error, Result};

/// How many compiled snapshots a reader keeps.
const MAX_RULES: usize = 16;

/// It holds one of the store's connections until it is dropped.
pub struct Reader {
    pub(super) source: Source,
    pub(super) state: State,
    pub(super) tags: Tags,
    root: Arc<Root>,
    decryptor: Decryptor,
    rules: HashMap<String, Arc<Rules>>,
}

/// A record whose content is still encrypted.
#[derive(Debug, Clone)]
pub struct Stored {
    pub record: Record,
    /// Whether it had content that retention or an erasure has removed.
    pub erased: bool,
    hash: Hash,
    content: Option<Vec<u8>>,
}

/// A record as listings and exports give it.
#[derive(Serialize)]
pub struct RecordView<'a> {
    #[serde(flatten)]
    record: &'a Record,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<&'a Content>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    erased: bool,
}

impl Stored {
    pub fn shown<'a>(&'a self, content: Option<&'a Content>) -> RecordView<'a> {
        RecordView { record: &self.record, content, erased: self.erased }
    }

    pub fn has_content(&self) -> bool {
        self.record.commitment.is_some() && !self.erased
    }

    pub fn sort_key(&self) -> SortKey {
        let Record { id, time, .. } = &self.record;
        (time.as_millisecond(), id.log.clone(), id.seq.cast_signed())
    }
}

/// What could not be read. It is shown beside the other records, which are then needed all the more.
#[derive(Debug, Default, Serialize, serde::Deserialize)]
pub struct Damage(pub Vec<String>);

impl Damage {
    const MAX_SHOWN: usize = 10;

    pub fn tolerate<T>(&mut self, read: Result<Option<T>>) -> Result<Option<T>> {
        let Err(Error::Unreadable(why)) = read else { return read };
        self.add(why);
        Ok(None)
    }

    pub fn add(&mut self, why: String) {
        if self.0.len() < Self::MAX_SHOWN && !self.0.contains(&why) {
            self.0.push(why);
        }
    }
}

/// Names the record in an error that is about it.
fn naming_record(record: impl std::fmt::Display) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Unreadable(why) => Error::Unreadable(format!("record {record}: {why}")),
        other => other,
    }
}

impl Reader {
    pub async fn open(state: &State) -> Result<Self> {
        Ok(Self::on(Source::live(&state.store, state.schema).await?, state))
    }

    /// A reader that sees the store as it stands now, whatever is written meanwhile.
    pub async fn consistent(state: &State) -> Result<Self> {
        Ok(Self::on(Source::consistent(&state.store, state.schema).await?, state))
    }

    fn on(source: Source, state: &State) -> Self {
        let root = state.keys.root();
        let tags = Tags::new(&root);
        let state = state.clone();
        Self { source, state, tags, root, decryptor: Decryptor::default(), rules: HashMap::new() }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// For a query of the store's other tables, without a second connection.
    pub async fn db(&mut self) -> Result<Lent<'_>> {
        self.source.db().await
    }

    /// Saves compiling rules that the caller has at hand.
    pub fn remember(&mut self, rules: Arc<Rules>) {
        self.rules.insert(rules.hash().into(), rules);
    }

    pub(super) async fn signers(&mut self) -> Result<Vec<Signer>> {
        Signer::all(self.source.db().await?.get(), &self.root).await
    }

    /// Every key that has signed for this store, oldest first.
    pub async fn public_keys(&mut self) -> Result<Vec<PublicKey>> {
        Ok(self.signers().await?.into_iter().map(|signer| signer.public).collect())
    }

    pub async fn record(&mut self, id: &RecordId) -> Result<Option<Stored>> {
        if id.log.contains('\0') {
            return Ok(None);
        }
        let row = self.source.record(&id.log, id.seq.cast_signed()).await?;
        row.map(|row| self.parse(row)).transpose()
    }

    pub(super) fn parse(&self, row: Row) -> Result<Stored> {
        let hash = Subtree::leaf(0, &row.leaf).hash;
        let record = (self.tags.record(&row.log, &hash) == row.tag)
            .then(|| serde_json::from_slice::<Record>(&row.leaf).ok())
            .flatten()
            .filter(|record| record.id.log == row.log && record.id.seq.cast_signed() == row.seq);
        let Some(record) = record else {
            let why = Error::Unreadable("it was altered or moved".into());
            return Err(naming_record(format_args!("{}-{}", row.log, row.seq))(why));
        };
        let erased = self.is_erased(&row.log, &hash, row.content.as_deref());
        Ok(Stored { record, erased, hash, content: row.content })
    }

    fn is_erased(&self, log: &str, leaf: &Hash, content: Option<&[u8]>) -> bool {
        content.is_some_and(|mark| mark.len() == 16 && mark == self.tags.erased(log, leaf))
    }

    /// A record's content. `None` if it had none or it was erased.
    pub async fn content(&mut self, stored: &Stored) -> Result<Option<Content>> {
        let opened = self.decrypt(stored).await?;
        let parse = |Decrypted { json, .. }| {
            heavy::off_worker(json.len(), || serde_json::from_slice(&json))
        };
        Ok(opened.map(parse).transpose()?)
    }

    /// A record's content as it was hashed.
    pub(super) async fn decrypt(&mut self, stored: &Stored) -> Result<Option<Decrypted>> {
        let Stored { record, hash, content, .. } = stored;
        let opened = self
            .decrypt_column(&record.id.log, hash, record.commitment.as_deref(), content.as_deref())
            .await;
        opened.map_err(naming_record(&record.id))
    }

    /// Opens the content column of the record whose leaf has this hash and commitment.
    pub(super) async fn decrypt_column(
        &mut self,
        log: &str,
        leaf: &Hash,
        commitment: Option<&str>,
        content: Option<&[u8]>,
    ) -> Result<Option<Decrypted>> {
        let why = match (commitment, content) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) if self.is_erased(log, leaf, content) => return Ok(None),
            (Some(commitment), Some(sealed)) => {
                let opened = self.decryptor.open(&mut self.source, &self.root, sealed).await?;
                let hash = || packing::commitment(&opened.salt, &opened.json);
                if heavy::off_worker(opened.json.len(), hash) == commitment {
                    return Ok(Some(opened));
                }
                "its content is another record's"
            }
            (Some(_), None) => "its content was removed, and not by an erasure",
            (None, Some(_)) => "content was added to it",
        };
        Err(Error::Unreadable(why.into()))
    }

    /// The rules that records name by this hash.
    pub(super) async fn stored_rules(&mut self, hash: &str) -> Result<StoredRules> {
        StoredRules::open(&self.root, hash, self.source.snapshot(hash).await?)
    }

    pub async fn snapshot(&mut self, hash: &str) -> Result<Snapshot> {
        Ok(serde_json::from_slice(&self.stored_rules(hash).await?.json)?)
    }

    /// The rules of a past decision, compiled.
    pub async fn rules(&mut self, hash: &str) -> miette::Result<Arc<Rules>> {
        if let Some(rules) = self.rules.get(hash) {
            return Ok(rules.clone());
        }
        let rules = Arc::new(Rules::compile(self.snapshot(hash).await?)?);
        if self.rules.len() == MAX_RULES {
            self.rules.clear();
        }
        self.rules.insert(hash.into(), rules.clone());
        Ok(rules)
    }
}

/// A record's content, checked against the record. `None` if it had none or it was erased.
pub async fn content(state: &State, record: &RecordId) -> Result<Option<Content>> {
    let mut reader = Reader::open(state).await?;
    match reader.record(record).await? {
        Some(stored) => reader.content(&stored).await,
        None => Ok(None),
    }
}
