//! Rate limits, by key.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_gets_its_own_burst() {
        let rates = Rates::new(Duration::from_hours(1), 3);
        assert_eq!([(); 4].map(|()| rates.take("a")), [true, true, true, false]);
        assert!(rates.take("b"));
    }
}
