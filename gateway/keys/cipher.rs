//! Authenticated encryption.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use miette::Diagnostic;

use crate::store;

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

impl From<CryptoError> for store::Error {
    fn from(error: CryptoError) -> Self {
        Self::Unreadable(error.to_string())
    }
}
