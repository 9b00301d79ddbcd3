//! The memory that buffered bodies may take, for each agent and in all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Code, Refusal};
use crate::base::config::Size;
use crate::base::limits::Limits;

pub struct MemoryBudget {
    one: Size,
    all: Size,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    all: usize,
    by_agent: HashMap<String, usize>,
}

/// One body's share of the [`MemoryBudget`], given back when dropped.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    agent: String,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Arc::new(Self { one: limits.body, all: limits.buffered, used: Mutex::default() })
    }

    /// An empty reservation, to grow as bytes arrive.
    pub fn reserve(self: &Arc<Self>, agent: &str) -> Reservation {
        Reservation { budget: self.clone(), agent: agent.to_owned(), bytes: 0 }
    }
}

impl Reservation {
    /// Refuses a body of this length as too large, before any of it is read.
    pub fn check_length(&self, bytes: u64) -> Result<(), Refusal> {
        let most = self.budget.one;
        if bytes <= most.0 as u64 {
            return Ok(());
        }
        let reason = format!("The body must be read whole, and is over {most} (limits.body).");
        Err(Refusal::new(Code::TooLarge, reason))
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.check_length(self.bytes.saturating_add(bytes) as u64)?;
        let MemoryBudget { all, used, .. } = &*self.budget;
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
        if self.bytes == 0 {
            return;
        }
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
    fn one_agent_gets_at_most_half_of_the_buffers() {
        let budget =
            MemoryBudget::new(&Limits { body: Size(8), buffered: Size(20), ..Limits::default() });
        let mut first = budget.reserve("a");
        let mut second = budget.reserve("a");
        first.grow(8).unwrap();
        assert_eq!(first.grow(1).unwrap_err().code, Code::TooLarge);
        assert_eq!(second.grow(3).unwrap_err().code, Code::Throttled);
        budget.reserve("b").grow(8).unwrap();
        drop(first);
        second.grow(8).unwrap();
    }
}
