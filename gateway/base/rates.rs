//! Rate limits, by key.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};

/// Fewer keys than this are not worth a sweep.
const MIN_SWEEP: usize = 1024;

/// A token bucket for each key.
pub struct Rates {
    /// By the key's hash, so that no key is copied, however long it is.
    limiter: DefaultKeyedRateLimiter<u64>,
    /// Seeded at random, so that nobody can choose a key that shares another's bucket.
    hasher: RandomState,
    /// The number of keys at which the idle ones are dropped.
    sweep_at: AtomicUsize,
}

impl Rates {
    /// One token every `interval`, and `burst` at once.
    pub fn new(interval: Duration, burst: u32) -> Self {
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let burst = NonZeroU32::new(burst).unwrap_or(NonZeroU32::MIN);
        Self {
            limiter: RateLimiter::keyed(quota.allow_burst(burst)),
            hasher: RandomState::new(),
            sweep_at: MIN_SWEEP.into(),
        }
    }

    /// Takes a token, if there is one.
    pub fn take(&self, key: &str) -> bool {
        if self.limiter.len() >= self.sweep_at.load(Ordering::Relaxed) {
            self.sweep();
        }
        self.limiter.check_key(&self.hasher.hash_one(key)).is_ok()
    }

    /// The next sweep waits until the keys have doubled, which keeps the cost of a call constant.
    fn sweep(&self) {
        self.limiter.retain_recent();
        self.limiter.shrink_to_fit();
        self.sweep_at.store(MIN_SWEEP.max(2 * self.limiter.len()), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_for_many_keys(rates: &Rates) {
        assert!((0..10 * MIN_SWEEP).all(|key| rates.take(&key.to_string())));
    }

    #[test]
    fn each_key_gets_its_own_burst() {
        let rates = Rates::new(Duration::from_hours(1), 3);
        assert_eq!([(); 4].map(|()| rates.take("a")), [true, true, true, false]);
        assert!(rates.take("b"));
    }

    #[test]
    fn idle_keys_are_dropped() {
        let rates = Rates::new(Duration::from_nanos(1), 1);
        take_for_many_keys(&rates);
        assert!(rates.limiter.len() <= MIN_SWEEP);
    }

    #[test]
    fn a_sweep_refills_no_bucket() {
        let rates = Rates::new(Duration::from_hours(1), 1);
        assert!(rates.take("a"));
        take_for_many_keys(&rates);
        assert!(!rates.take("a"));
    }
}
