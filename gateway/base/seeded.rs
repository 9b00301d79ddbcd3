//! Settings for property tests, which try the same cases on every run.

use proptest::test_runner::{Config, RngSeed};

pub fn cases(count: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(count) }
}
