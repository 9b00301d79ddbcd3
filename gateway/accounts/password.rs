//! Passwords, hashed with Argon2id away from the threads that carry calls.

use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use tokio::sync::Semaphore;

use super::{Result, invalid};

pub const MIN_PASSWORD_LENGTH: usize = 12;

/// Each hash takes 19 MiB and a core, and anyone may ask for one.
static HASH_PERMITS: Semaphore = Semaphore::const_new(2);

pub async fn hash(password: &str) -> Result<String> {
    if !(MIN_PASSWORD_LENGTH..=1024).contains(&password.chars().count()) {
        return Err(invalid(format!("a password has {MIN_PASSWORD_LENGTH} to 1024 characters")));
    }
    let password = password.to_owned();
    let hashed =
        run_limited(move || Argon2::default().hash_password(password.as_bytes()).ok()).await;
    hashed.map(|hash| hash.to_string()).ok_or_else(|| invalid("the password cannot be hashed"))
}

/// Takes as long without a hash as with one, so that timing does not tell which names exist.
pub async fn matches(password: &str, hash: Option<&str>) -> bool {
    let password = password.to_owned();
    let hash = hash.and_then(|h| PasswordHash::new(h).ok());
    let verified = run_limited(move || match hash {
        Some(hash) => Argon2::default().verify_password(password.as_bytes(), &hash).ok(),
        None => Argon2::default().hash_password(password.as_bytes()).ok().and(None),
    });
    verified.await.is_some()
}

async fn run_limited<T: Send + 'static>(
    work: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    let permit = HASH_PERMITS.acquire().await.ok()?;
    // The permit goes with the work, which runs on even if the caller leaves.
    let work = move || (work(), permit).0;
    tokio::task::spawn_blocking(work).await.ok()?
}
