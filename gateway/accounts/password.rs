//! Passwords, hashed with Argon2id away from the threads that carry calls.

use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use tokio::sync::Semaphore;

use super::{Result, invalid};

pub const SHORTEST_PASSWORD: usize = 12;

/// Each hash takes 19 MiB and a core, and anyone may ask for one.
static HASHING: Semaphore = Semaphore::const_new(2);

pub async fn hash(password: &str) -> Result<String> {
    if !(SHORTEST_PASSWORD..=1024).contains(&password.chars().count()) {
        return Err(invalid(format!("a password has {SHORTEST_PASSWORD} to 1024 characters")));
    }
    let password = password.to_owned();
    let hashed = in_turn(move || Argon2::default().hash_password(password.as_bytes()).ok()).await;
    hashed.map(|hash| hash.to_string()).ok_or_else(|| invalid("the password cannot be hashed"))
}

/// Takes as long without a hash as with one, so that timing does not tell which names exist.
pub async fn matches(password: &str, hash: Option<&str>) -> bool {
    let (password, hash) = (password.to_owned(), hash.and_then(|h| PasswordHash::new(h).ok()));
    let verified = in_turn(move || match hash {
        Some(hash) => Argon2::default().verify_password(password.as_bytes(), &hash).ok(),
        None => Argon2::default().hash_password(password.as_bytes()).ok().and(None),
    });
    verified.await.is_some()
}

async fn in_turn<T: Send + 'static>(
    work: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    let turn = HASHING.acquire().await.ok()?;
    // The turn goes with the work, which runs on even if the caller leaves.
    let work = move || (work(), turn).0;
    tokio::task::spawn_blocking(work).await.ok()?
}
