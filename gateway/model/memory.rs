//! The memory that buffered bodies may take: for each actor, for each agent and in all.
//!
//! A share depends on what is still free, as in a network switch's buffer. An agent may hold as
//! much as stays free, and an actor as much as its agent could still add. So however many take
//! all that they can, room is left for the next.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Code, Principal, Refusal};
use crate::base::config::Size;
use crate::base::limits::Limits;

/// An actor may hold this much whatever others do.
const ASSURED: usize = 256 << 10;

pub struct MemoryBudget {
    one: Size,
    all: Size,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    all: usize,
    by_agent: Totals,
    by_actor: Totals,
}

#[derive(Default)]
struct Totals(HashMap<String, usize>);

/// One body's share of the [`MemoryBudget`], given back when dropped.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    /// `None` for an operator's command.
    owner: Option<Arc<Principal>>,
    bytes: usize,
}

struct CountedBytes {
    bytes: Vec<u8>,
    _memory: Reservation,
}

impl MemoryBudget {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Arc::new(Self { one: limits.body, all: limits.buffered, used: Mutex::default() })
    }

    /// An empty reservation, to grow as bytes arrive.
    pub fn reserve(self: &Arc<Self>, owner: Option<&Arc<Principal>>) -> Reservation {
        Reservation { budget: self.clone(), owner: owner.cloned(), bytes: 0 }
    }
}

impl Reservation {
    /// Another, empty, for the same actor.
    pub fn sibling(&self) -> Self {
        self.budget.reserve(self.owner.as_ref())
    }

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
        let MemoryBudget { one, all: limit, used } = &*self.budget;
        let (actor, agent) = self.names();
        let mut used = used.lock();
        let [all, of_agent, of_actor] =
            [used.all, used.by_agent.get(agent), used.by_actor.get(actor)].map(|it| it + bytes);
        // With a small limit, no share would hold one body.
        let is_one_body_alone = all <= one.0.min(limit.0 / 2) && all == of_actor;
        if of_actor > ASSURED && all + of_agent + 2 * of_actor > limit.0 && !is_one_body_alone {
            let reason = format!(
                "This actor has too many large bodies in flight for its share of {limit} \
                 (limits.buffered)."
            );
            return Err(Refusal::new(Code::Throttled, reason));
        }
        used.add(actor, agent, bytes);
        drop(used);
        self.bytes += bytes;
        Ok(())
    }

    /// Counts a copy that cannot be refused. The actor's later bodies have that much less room.
    pub fn add(&mut self, bytes: usize) {
        let (actor, agent) = self.names();
        self.budget.used.lock().add(actor, agent, bytes);
        self.bytes += bytes;
    }

    /// The bytes, which keep this reservation for as long as anything holds them.
    pub fn attach(self, bytes: Vec<u8>) -> Bytes {
        match self.bytes {
            0 => bytes.into(),
            _ => Bytes::from_owner(CountedBytes { bytes, _memory: self }),
        }
    }

    fn names(&self) -> (&str, &str) {
        self.owner.as_ref().map_or(("", ""), |owner| (&owner.id, &owner.agent))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let (actor, agent) = self.names();
        let mut used = self.budget.used.lock();
        used.all -= self.bytes;
        used.by_agent.subtract(agent, self.bytes);
        used.by_actor.subtract(actor, self.bytes);
    }
}

impl Used {
    fn add(&mut self, actor: &str, agent: &str, bytes: usize) {
        if bytes > 0 {
            self.all += bytes;
            self.by_agent.add(agent, bytes);
            self.by_actor.add(actor, bytes);
        }
    }
}

impl Totals {
    fn get(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or_default()
    }

    fn add(&mut self, name: &str, bytes: usize) {
        match self.0.get_mut(name) {
            Some(total) => *total += bytes,
            None => drop(self.0.insert(name.into(), bytes)),
        }
    }

    fn subtract(&mut self, name: &str, bytes: usize) {
        match self.0.get_mut(name) {
            Some(total) if *total > bytes => *total -= bytes,
            _ => drop(self.0.remove(name)),
        }
    }
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Takes all that it can, a mebibyte at a time.
    fn fill(budget: &Arc<MemoryBudget>, agent: &str, actor: &str) -> Vec<Reservation> {
        let principal = Principal::imagined(agent, Vec::new(), Default::default());
        let owner = Arc::new(Principal { id: actor.into(), ..principal });
        let take = || {
            let mut memory = budget.reserve(Some(&owner));
            memory.grow(MIB).ok().map(|()| memory)
        };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn room_is_left_for_a_sibling_and_for_another_agent() {
        let budget = MemoryBudget::new(&Limits::default());
        let names = [("a", "a1"), ("a", "a2"), ("a", "a3"), ("b", "b1"), ("c", "c1"), ("d", "d1")];
        let held = names.map(|(agent, actor)| fill(&budget, agent, actor));
        assert_eq!(held.each_ref().map(Vec::len), [128, 64, 32, 72, 54, 40]);
        drop(held);
        assert_eq!(fill(&budget, "a", "a3").len(), 128);
    }

    #[test]
    fn a_small_body_fits_when_all_is_taken_and_bytes_keep_their_reservation() {
        let budget = MemoryBudget::new(&Limits::default());
        let mut all = budget.reserve(None);
        all.add(512 * MIB);
        let bytes = all.attach(Vec::new());
        assert!(fill(&budget, "a", "a1").is_empty());
        let owner = Arc::new(Principal::imagined("a", Vec::new(), Default::default()));
        budget.reserve(Some(&owner)).grow(ASSURED).unwrap();
        drop(bytes);
        assert_eq!(budget.reserve(None).grow(65 * MIB).unwrap_err().code, Code::TooLarge);
        budget.reserve(None).grow(64 * MIB).unwrap();
    }
}
