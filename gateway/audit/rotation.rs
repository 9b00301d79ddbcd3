//! Replacing the signing key, and the root secret.

use miette::Result;

use super::checkpoint::Signer;
use super::{Log, PublicKey, erase, keyring, snapshots};
use crate::keys::Root;
use crate::model::Entry;
use crate::store::log::next_epoch;

/// Makes a new signing key. Every gateway signs with it from its next commit on.
pub async fn replace_signing_key(log: &Log, by: &str) -> Result<PublicKey> {
    let root = log.state().keys.root();
    let mut batch = erase::lock(log).await?;
    let old = Signer::current(batch.connection(), &root).await?;
    let new = Signer::create(batch.connection(), &root, old.generation + 1).await?;
    next_epoch(batch.connection()).await?;
    batch.push(Entry::admin("rotate_key", Some(by), Some(&new.public.to_string())));
    batch.commit().await?;
    Ok(new.public)
}

/// Wraps every stored key by `new`, in one transaction. Gives the new signing key.
///
/// Nothing that leads to `new` is stored, so each gateway must find it in its own file.
pub async fn replace_root(log: &Log, new: Root, by: &str) -> Result<PublicKey> {
    let state = log.state();
    let old = state.keys.root();
    let mut batch = erase::lock(log).await?;
    let db = batch.connection();
    // The first stops the writers that there are. The second reaches one that began meanwhile.
    next_epoch(db).await?;
    let new = state.keys.replace(db, new).await?;
    next_epoch(db).await?;
    keyring::rewrap_all(db, state.store.dialect(), &old, &new).await?;
    snapshots::rewrap_all(db, &old, &new).await?;
    let signer = Signer::rewrap_all(db, &old, &new).await?;
    batch.push(Entry::admin("rotate_root", Some(by), Some(&signer.public.to_string())));
    batch.commit().await?;
    Ok(signer.public)
}
