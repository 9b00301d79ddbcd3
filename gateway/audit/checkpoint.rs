//! Signed notes and checkpoints, in the formats of C2SP.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::ExposeSecret;

use super::tree::sha256;
use crate::keys::Root;
use crate::model::Checkpoint;
use crate::store::{self, Connection};

const NAME: &str = "tollhouse";
const ORIGIN: &str = "tollhouse/";
const ED25519_TYPE: u8 = 1;

/// Written `tollhouse+<key id>+<key>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey {
    id: Vec<u8>,
    key: Vec<u8>,
}

pub struct Signer {
    pair: Ed25519KeyPair,
    pub public: PublicKey,
    pub generation: i64,
}

impl Checkpoint {
    pub fn text(&self) -> String {
        format!("{ORIGIN}{}\n{}\n{}\n", self.log, self.size, BASE64_STANDARD.encode(self.root))
    }

    /// Reads a note that one of `keys` signed.
    pub fn open(note: &str, keys: &[PublicKey]) -> Option<Self> {
        Self::unverified(signed_text(note, keys)?)
    }

    /// Reads a note, whoever signed it.
    pub(super) fn unverified(note: &str) -> Option<Self> {
        let mut lines = note.lines();
        Some(Self {
            log: lines.next()?.strip_prefix(ORIGIN)?.into(),
            size: lines.next()?.parse().ok()?,
            root: BASE64_STANDARD.decode(lines.next()?).ok()?.try_into().ok()?,
        })
    }
}

/// The text of a note, if one of `keys` signed it. Signatures by other keys are ignored.
pub fn signed_text<'a>(note: &'a str, keys: &[PublicKey]) -> Option<&'a str> {
    let (text, signatures) = note.split_at_checked(note.rfind("\n\n")? + 1)?;
    let signs = |line: &str| {
        let signature = line.strip_prefix("— ")?.strip_prefix(NAME)?.strip_prefix(' ')?;
        let signature = BASE64_STANDARD.decode(signature).ok()?;
        let (id, signature) = signature.split_at_checked(4)?;
        let key = keys.iter().find(|key| key.id == id)?;
        UnparsedPublicKey::new(&ED25519, &key.key).verify(text.as_bytes(), signature).ok()
    };
    signatures.lines().find_map(signs).map(|()| text)
}

impl PublicKey {
    fn new(key: &[u8]) -> Self {
        let id = sha256(&[NAME.as_bytes(), b"\n", &[ED25519_TYPE], key]);
        Self { id: id.into_iter().take(4).collect(), key: key.into() }
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = BASE64_STANDARD.encode([&[ED25519_TYPE], &*self.key].concat());
        write!(f, "{NAME}+{}+{key}", hex::encode(&self.id))
    }
}

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let bytes = text.splitn(3, '+').nth(2).and_then(|key| BASE64_STANDARD.decode(key).ok());
        let key = bytes.and_then(|bytes| bytes.get(1..).map(Self::new));
        key.filter(|key| key.to_string() == text)
            .ok_or("this is not a public key as `tollhouse audit key` prints it")
    }
}

impl Signer {
    /// Every key that has signed for this store, oldest first.
    pub async fn all(db: &mut Connection, root: &Root) -> store::Result<Vec<Self>> {
        let open = |(generation, wrapped)| {
            let seed = root.unwrap(&wrapping_name(generation), wrapped).ok();
            seed.and_then(|seed| Self::new(generation, seed.expose_secret())).ok_or_else(|| {
                store::Error::Unreadable(format!("signing key {generation} was altered"))
            })
        };
        store::log::signing_keys(db).await?.into_iter().map(open).collect()
    }

    /// The newest key, made on first use.
    pub async fn current(db: &mut Connection, root: &Root) -> store::Result<Self> {
        match Self::all(db, root).await?.pop() {
            Some(signer) => Ok(signer),
            None => Self::create(db, root, 1).await,
        }
    }

    pub async fn create(db: &mut Connection, root: &Root, generation: i64) -> store::Result<Self> {
        let wrapped =
            root.wrap(&wrapping_name(generation), &crate::base::random::random::<32>())?;
        store::log::insert_signing_key(db, generation, wrapped).await?;
        Self::all(db, root).await?.pop().ok_or(sqlx::Error::RowNotFound.into())
    }

    /// Wraps every key by `new`, and adds one that `old` has never opened.
    pub async fn rewrap_all(db: &mut Connection, old: &Root, new: &Root) -> store::Result<Self> {
        let mut newest = 0;
        for (generation, wrapped) in store::log::take_signing_keys(db).await? {
            let wrapped = new.rewrap(old, &wrapping_name(generation), wrapped)?;
            store::log::insert_signing_key(db, generation, wrapped).await?;
            newest = newest.max(generation);
        }
        Self::create(db, new, newest + 1).await
    }

    fn new(generation: i64, seed: &[u8]) -> Option<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed).ok()?;
        Some(Self { public: PublicKey::new(pair.public_key().as_ref()), pair, generation })
    }

    /// `text`, which ends with a line feed, as a signed note.
    pub fn note(&self, text: &str) -> String {
        let signature = [&*self.public.id, self.pair.sign(text.as_bytes()).as_ref()].concat();
        format!("{text}\n— {NAME} {}\n", BASE64_STANDARD.encode(signature))
    }
}

fn wrapping_name(generation: i64) -> String {
    format!("signing key {generation}")
}
