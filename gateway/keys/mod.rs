//! The root secret, and the keys that it derives or wraps.

mod mark;
mod state;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use miette::{Diagnostic, Result};
use secrecy::{ExposeSecret, SecretSlice};

use crate::store::{self, Store};

pub use mark::Mark;
pub use state::{ROOT_FILE, State};

/// The root secret. Everything else is derived from it, or stored wrapped by it.
pub struct Keys {
    root: hmac::Key,
    wrapping: Cipher,
}

/// Authenticated encryption under one key. GCM-SIV keeps random nonces safe at any volume.
pub struct Cipher(LessSafeKey);

#[derive(Debug, thiserror::Error, Diagnostic)]
#[error("the data does not match its key: it was altered, or the root secret is another store's")]
pub struct CryptoError;

impl Cipher {
    pub fn new(key: &[u8]) -> Result<Self, CryptoError> {
        let key = UnboundKey::new(&AES_256_GCM_SIV, key).map_err(|_| CryptoError)?;
        Ok(Self(LessSafeKey::new(key)))
    }

    /// Encrypts `data`, bound to `context`. The result is ciphertext, tag and nonce.
    pub fn seal(&self, context: &[u8], mut data: Vec<u8>) -> Result<Vec<u8>, CryptoError> {
        let nonce = rand::random::<[u8; NONCE_LEN]>();
        self.0
            .seal_in_place_append_tag(Nonce::from(&nonce), Aad::from(context), &mut data)
            .map_err(|_| CryptoError)?;
        data.extend(nonce);
        Ok(data)
    }

    pub fn open(&self, context: &[u8], mut sealed: Vec<u8>) -> Result<Vec<u8>, CryptoError> {
        let (data, nonce) = sealed.split_last_chunk_mut::<NONCE_LEN>().ok_or(CryptoError)?;
        let opened = self.0.open_in_place(Nonce::from(&*nonce), Aad::from(context), data);
        let length = opened.map_err(|_| CryptoError)?.len();
        sealed.truncate(length);
        Ok(sealed)
    }
}

impl Keys {
    pub fn new(root: &[u8; 32]) -> Result<Self, CryptoError> {
        let root = hmac::Key::new(hmac::HMAC_SHA256, root);
        let wrapping = Cipher::new(hmac::sign(&root, b"wrapping").as_ref())?;
        Ok(Self { root, wrapping })
    }

    /// 32 bytes that are the same on every replica and unrelated to those of any other purpose.
    pub fn derive(&self, purpose: &str) -> SecretSlice<u8> {
        hmac::sign(&self.root, format!("derive {purpose}").as_bytes()).as_ref().to_vec().into()
    }

    /// An HMAC-SHA256 key for one purpose.
    pub fn mac(&self, purpose: &str) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.derive(purpose).expose_secret())
    }

    pub fn wrap(&self, name: &str, secret: &[u8]) -> Result<Vec<u8>, CryptoError> {
        self.wrapping.seal(name.as_bytes(), secret.to_vec())
    }

    pub fn unwrap(&self, name: &str, wrapped: Vec<u8>) -> Result<SecretSlice<u8>, CryptoError> {
        self.wrapping.open(name.as_bytes(), wrapped).map(Into::into)
    }

    /// The stored secret of this name, made on first use. Racing replicas get the same one.
    pub async fn stored(
        &self,
        store: &Store,
        name: &str,
        generate: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<SecretSlice<u8>> {
        let wrapped = match store::keys::get(store, name).await? {
            Some(wrapped) => wrapped,
            None => store::keys::get_or_insert(store, name, self.wrap(name, &generate()?)?).await?,
        };
        Ok(self.unwrap(name, wrapped)?)
    }
}
