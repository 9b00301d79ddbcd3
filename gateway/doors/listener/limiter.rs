//! Counts connections: in all, for each actor, and those that are not identified yet.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::base::limits::Limits;
use crate::model::{Code, Refusal};

pub struct ConnectionLimiter {
    limits: Limits,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    next: u64,
    /// Oldest first.
    anonymous: BTreeMap<u64, CancellationToken>,
    owners: HashMap<u64, String>,
    by_actor: HashMap<String, u32>,
}

/// One connection's place, given back when dropped.
pub struct ConnectionSlot {
    limiter: Arc<ConnectionLimiter>,
    number: u64,
    evicted: CancellationToken,
}

impl ConnectionLimiter {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Arc::new(Self { limits: limits.clone(), taken: Mutex::default() })
    }

    /// Room is made by closing the oldest unidentified connection, so that idle strangers
    /// cannot keep agents out.
    pub fn take(self: &Arc<Self>) -> Result<ConnectionSlot, Refusal> {
        let all = self.limits.connections;
        let anonymous = self.limits.connections_unauthenticated;
        let mut taken = self.taken.lock();
        let waiting = taken.anonymous.len();
        if waiting + taken.owners.len() >= all.get() as usize || waiting >= anonymous.get() as usize
        {
            let (_, oldest) = taken.anonymous.pop_first().ok_or_else(|| {
                throttled(format!("The gateway has {all} connections (limits.connections)."))
            })?;
            oldest.cancel();
        }
        taken.next += 1;
        let number = taken.next;
        let evicted = CancellationToken::new();
        taken.anonymous.insert(number, evicted.clone());
        Ok(ConnectionSlot { limiter: self.clone(), number, evicted })
    }
}

impl ConnectionSlot {
    /// Counts the connection as the first actor's that is identified on it.
    pub fn claim(&self, actor: &str) -> Result<(), Refusal> {
        let mut taken = self.limiter.taken.lock();
        if taken.owners.contains_key(&self.number) {
            return Ok(());
        }
        let most = self.limiter.limits.connections_per_actor;
        if taken.by_actor.get(actor).is_some_and(|count| *count >= most.get()) {
            return Err(throttled(format!(
                "This actor has {most} connections (limits.connections_per_actor)."
            )));
        }
        taken.anonymous.remove(&self.number).ok_or_else(|| self.eviction())?;
        taken.owners.insert(self.number, actor.to_owned());
        *taken.by_actor.entry(actor.to_owned()).or_default() += 1;
        Ok(())
    }

    /// Resolves if the connection must make room. It never does after a claim.
    pub async fn evicted(&self) -> Refusal {
        self.evicted.cancelled().await;
        self.eviction()
    }

    fn eviction(&self) -> Refusal {
        throttled(
            "This connection had presented no token when its place was needed \
             (limits.connections_unauthenticated, limits.connections).",
        )
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut taken = self.limiter.taken.lock();
        taken.anonymous.remove(&self.number);
        if let Some(actor) = taken.owners.remove(&self.number)
            && let Some(count) = taken.by_actor.remove(&actor)
            && count > 1
        {
            taken.by_actor.insert(actor, count - 1);
        }
    }
}

fn throttled(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::Throttled, reason)
}
