//! HTTP/1 connections that wait for another request.
//!
//! Pingora's pool starts a task to watch each one, at every call. These are looked at only when taken.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::net::wire::Wire;

/// A request that meets a closing connection fails, and common servers close at 5 s.
const LONGEST: Duration = Duration::from_secs(4);
const MOST: usize = 1024;

#[derive(Default)]
pub struct Idle(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    /// Newest last.
    by_key: HashMap<u64, Vec<(Instant, Wire)>>,
    count: usize,
    swept: bool,
}

impl Idle {
    /// The newest connection on which the server has neither spoken nor hung up.
    pub fn take(&self, key: u64) -> Option<Wire> {
        loop {
            let mut waiting = self.0.lock();
            let (since, wire) = waiting.by_key.get_mut(&key)?.pop()?;
            waiting.count -= 1;
            drop(waiting);
            if since.elapsed() < LONGEST && wire.is_quiet() {
                return Some(wire);
            }
        }
    }

    pub fn keep(self: &Arc<Self>, key: u64, wire: Wire) {
        let mut waiting = self.0.lock();
        if waiting.count < MOST {
            waiting.by_key.entry(key).or_default().push((Instant::now(), wire));
            waiting.count += 1;
        }
        if !std::mem::replace(&mut waiting.swept, true) {
            tokio::spawn(self.clone().sweep());
        }
    }

    /// Closes the old ones, until none is left.
    async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LONGEST / 4).await;
            let mut waiting = self.0.lock();
            waiting.by_key.retain(|_, wires| {
                wires.retain(|(since, _)| since.elapsed() < LONGEST);
                !wires.is_empty()
            });
            waiting.count = waiting.by_key.values().map(Vec::len).sum();
            if waiting.count == 0 {
                waiting.swept = false;
                return;
            }
        }
    }
}
