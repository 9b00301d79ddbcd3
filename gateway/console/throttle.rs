//! Limits on guessing passwords, kept by each gateway for itself.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;

use super::page::Problem;
use crate::base::rates::Rates;

/// Each kind has its own attempts, so that a stranger cannot use up the owner's.
#[derive(Debug, Clone, Copy)]
pub enum Browser {
    Unknown,
    /// The right password has been given in it before.
    Known,
    SignedIn,
}

pub struct Throttle {
    /// Generous, since an ingress gives everyone one address.
    addresses: Rates,
    names_at_address: Rates,
    /// It fills as fast as one address can empty it.
    names: Rates,
    /// How often each account has signed in. It is part of the keys, so only failures add up.
    successes: Mutex<HashMap<String, u64>>,
}

impl Default for Throttle {
    fn default() -> Self {
        let minute = Duration::from_secs(60);
        Self {
            addresses: Rates::new(Duration::from_secs(1), 60),
            names_at_address: Rates::new(minute, 10),
            names: Rates::new(minute, 30),
            successes: Mutex::default(),
        }
    }
}

/// As accounts are named.
fn normal(name: &str) -> String {
    name.trim().to_ascii_lowercase().chars().take(254).collect()
}

fn take(rates: &Rates, key: &str) -> Result<(), Problem> {
    let refusal =
        || Problem::new(StatusCode::TOO_MANY_REQUESTS, "Too many attempts. Wait a minute.");
    rates.take(key).then_some(()).ok_or_else(refusal)
}

impl Throttle {
    pub fn visit(&self, peer: SocketAddr) -> Result<(), Problem> {
        take(&self.addresses, &peer.ip().to_string())
    }

    pub fn attempt(&self, peer: SocketAddr, name: &str, browser: Browser) -> Result<(), Problem> {
        let name = normal(name);
        // Successes cost a hash and a record too.
        match browser {
            Browser::Unknown => self.visit(peer)?,
            _ => take(&self.addresses, &format!("{browser:?} {name}"))?,
        }
        let successes = self.successes.lock().get(&name).copied().unwrap_or_default();
        let key = format!("{browser:?} {successes} {name}");
        take(&self.names_at_address, &format!("{} {key}", peer.ip()))?;
        take(&self.names, &key)
    }

    pub fn succeeded(&self, name: &str) {
        *self.successes.lock().entry(normal(name)).or_default() += 1;
    }
}
