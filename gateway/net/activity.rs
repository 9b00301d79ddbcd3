//! Tells a stream that has stalled from one that is only long.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::base::config::Period;
use crate::model::{Code, Refusal};

/// When a byte last moved, in either direction.
pub struct Activity(Mutex<Instant>);

impl Default for Activity {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl Activity {
    pub fn note(&self) {
        *self.0.lock() = Instant::now();
    }

    /// Resolves once nothing has moved for this long.
    pub async fn quiet_for(&self, time: Duration) {
        loop {
            let last = *self.0.lock();
            sleep_until(last + time).await;
            if *self.0.lock() == last {
                return;
            }
        }
    }
}

pub fn no_answer(limit: Period) -> Refusal {
    Refusal::new(Code::UpstreamTimeout, format!("No answer came in {limit} (limits.first_byte)."))
}

pub fn stalled(limit: Period) -> Refusal {
    Refusal::new(Code::UpstreamTimeout, format!("Nothing moved for {limit} (limits.idle_stream)."))
}
