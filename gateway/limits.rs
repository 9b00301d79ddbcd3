//! `[limits]`, and the two that every door shares: call rate and buffered bytes.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use crate::config::{Period, Size};
use crate::refusal::{Code, Refusal};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub header_bytes: Size,
    pub header_fields: NonZeroU32,
    pub header_time: Period,
    /// One buffered body or MCP message.
    pub body: Size,
    /// All buffered bodies together. One agent gets at most half.
    pub buffered: Size,
    pub json_depth: NonZeroU32,
    /// Text that is scanned before the decision and kept in the log, for each body.
    pub content: Size,
    pub content_per_hour: Size,
    pub connections: NonZeroU32,
    pub connections_per_actor: NonZeroU32,
    pub connections_unauthenticated: NonZeroU32,
    pub streams: NonZeroU32,
    pub holds_per_actor: NonZeroU32,
    pub holds_per_agent: NonZeroU32,
    /// Calls a second for each actor.
    pub rate: NonZeroU32,
    pub burst: NonZeroU32,
    pub dns: Period,
    pub connect: Period,
    pub tls: Period,
    pub first_byte: Period,
    pub idle_stream: Period,
    pub idle_connection: Period,
    pub commit: Period,
    pub free_disk: Size,
    /// How long a shutdown waits for calls in flight.
    pub drain: Period,
    /// stdio server processes, in all.
    pub processes: NonZeroU32,
    pub idle_process: Period,
}

impl Default for Config {
    fn default() -> Self {
        let count = |n| NonZeroU32::new(n).unwrap_or(NonZeroU32::MIN);
        Self {
            header_bytes: Size(64 << 10),
            header_fields: count(256),
            header_time: Period::seconds(30),
            body: Size::mib(64),
            buffered: Size::mib(512),
            json_depth: count(64),
            content: Size::mib(8),
            content_per_hour: Size::mib(2048),
            connections: count(10_000),
            connections_per_actor: count(1_024),
            connections_unauthenticated: count(1_000),
            streams: count(100),
            holds_per_actor: count(32),
            holds_per_agent: count(1_000),
            rate: count(500),
            burst: count(5_000),
            dns: Period::seconds(5),
            connect: Period::seconds(10),
            tls: Period::seconds(10),
            first_byte: Period::seconds(15 * 60),
            idle_stream: Period::seconds(3600),
            idle_connection: Period::seconds(120),
            commit: Period::seconds(5),
            free_disk: Size::mib(1024),
            drain: Period::seconds(25),
            processes: count(256),
            idle_process: Period::seconds(15 * 60),
        }
    }
}

/// A token bucket for each key, kept as the time at which it will be full again.
pub struct Rates {
    interval: Duration,
    capacity: Duration,
    full_at: Mutex<HashMap<String, Instant>>,
}

impl Rates {
    /// One token every `interval`, and `burst` at once.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, capacity: interval * burst, full_at: Mutex::default() }
    }

    /// Takes a token, if there is one.
    pub fn take(&self, key: &str) -> bool {
        let now = Instant::now();
        let mut buckets = self.full_at.lock();
        let Some(full_at) = buckets.get_mut(key) else {
            // Sweeping only when the map would grow keeps the cost constant for each call.
            if buckets.len() == buckets.capacity() {
                buckets.retain(|_, full_at| *full_at > now);
                let live = buckets.len();
                buckets.reserve(live);
            }
            buckets.insert(key.to_owned(), now + self.interval);
            return true;
        };
        let next = (*full_at).max(now) + self.interval;
        let allowed = next <= now + self.capacity;
        if allowed {
            *full_at = next;
        }
        allowed
    }
}

/// The memory that buffered bodies may take.
pub struct Budget {
    one: Size,
    all: Size,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    all: usize,
    by_agent: HashMap<String, usize>,
}

/// One body's share of the [`Budget`], given back when dropped.
pub struct Reservation {
    budget: Arc<Budget>,
    agent: String,
    bytes: usize,
}

impl Budget {
    pub fn new(limits: &Config) -> Arc<Self> {
        Arc::new(Self { one: limits.body, all: limits.buffered, used: Mutex::default() })
    }

    /// An empty reservation, to grow as bytes arrive.
    pub fn reserve(self: &Arc<Self>, agent: &str) -> Reservation {
        Reservation { budget: self.clone(), agent: agent.to_owned(), bytes: 0 }
    }
}

impl Reservation {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        let Budget { one, all, used } = &*self.budget;
        if self.bytes.saturating_add(bytes) > one.0 {
            let reason = format!("The body must be read whole, and is over {one} (limits.body).");
            return Err(Refusal::new(Code::TooLarge, reason));
        }
        let mut used = used.lock();
        let own = used.by_agent.get(&self.agent).copied().unwrap_or_default();
        if used.all + bytes > all.0 || own + bytes > all.0 / 2 {
            let reason = format!(
                "Too many large bodies are in flight: {all} in all, and half of that for one agent \
                 (limits.buffered)."
            );
            return Err(Refusal::new(Code::Throttled, reason));
        }
        used.all += bytes;
        used.by_agent.insert(self.agent.clone(), own + bytes);
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut used = self.budget.used.lock();
        used.all -= self.bytes;
        if let Some(own) = used.by_agent.get_mut(&self.agent) {
            *own -= self.bytes;
            if *own == 0 {
                used.by_agent.remove(&self.agent);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_gets_its_own_burst() {
        let rates = Rates::new(Duration::from_hours(1), 3);
        assert_eq!([(); 4].map(|()| rates.take("a")), [true, true, true, false]);
        assert!(rates.take("b"));
    }

    #[test]
    fn one_agent_gets_at_most_half_of_the_buffers() {
        let budget =
            Budget::new(&Config { body: Size(8), buffered: Size(20), ..Config::default() });
        let (mut first, mut second) = (budget.reserve("a"), budget.reserve("a"));
        first.grow(8).unwrap();
        assert_eq!(first.grow(1).unwrap_err().code, Code::TooLarge);
        assert_eq!(second.grow(3).unwrap_err().code, Code::Throttled);
        budget.reserve("b").grow(8).unwrap();
        drop(first);
        second.grow(8).unwrap();
    }
}
