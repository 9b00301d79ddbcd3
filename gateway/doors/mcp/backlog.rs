//! The events of a legacy request's stream, kept for a client that reconnects with `Last-Event-ID`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use bytes::Bytes;
use serde_json::value::RawValue;
use tokio::sync::watch;

use super::Caller;
use super::outlet::frame;
use crate::base::json::Json;
use crate::identity::Actor;
use crate::model::memory::{MemoryBudget, Reservation};

const MOST_EVENTS: usize = 128;
const KEPT_FOR: Duration = Duration::from_mins(5);

pub struct Backlog {
    serial: u64,
    request: Json,
    /// Whether the client's version expects an empty first event, for its id alone.
    pub primed: bool,
    budget: Arc<MemoryBudget>,
    actor: Arc<Actor>,
    kept: watch::Sender<Kept>,
}

#[derive(Default)]
pub struct Kept {
    count: u64,
    events: VecDeque<(u64, Bytes, Reservation)>,
    /// Whether the last event was written to the request's own connection.
    delivered: bool,
    closed: Option<Instant>,
}

/// What an event's id says. It names the request, so that one that is lost can be told so.
pub struct Position {
    pub serial: u64,
    pub event: u64,
    pub request: Json,
}

impl Position {
    pub fn read(id: &str) -> Option<Self> {
        let mut parts = id.strip_prefix("call.")?.split('.');
        let (serial, event) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let request = serde_json::from_slice(&BASE64.decode(parts.next()?).ok()?).ok()?;
        Some(Self { serial, event, request })
    }
}

impl Backlog {
    pub fn new(caller: Caller, serial: u64, request: &RawValue, primed: bool) -> Self {
        let (budget, actor) = (caller.gateway.budget.clone(), caller.actor.clone());
        Self {
            serial,
            request: request.to_owned(),
            primed,
            budget,
            actor,
            kept: Default::default(),
        }
    }

    /// Frames a message as the next event, and keeps it if there is room.
    pub fn push(&self, line: &[u8]) -> Bytes {
        let number = self.kept.borrow().count + 1;
        let id = format!("call.{}.{number}.{}", self.serial, BASE64.encode(self.request.get()));
        let event = frame(Some(&id), line);
        let mut room = self.budget.reserve(&self.actor.agent);
        self.kept.send_modify(|kept| {
            kept.count = number;
            if kept.events.len() == MOST_EVENTS {
                kept.events.pop_front();
            }
            if room.grow(line.len()).is_ok() {
                kept.events.push_back((number, event.clone(), room));
            }
        });
        event
    }

    pub fn follow(&self) -> watch::Receiver<Kept> {
        self.kept.subscribe()
    }

    pub fn is_followed(&self) -> bool {
        self.kept.receiver_count() > 0
    }

    pub fn mark_delivered(&self) {
        self.kept.send_modify(|kept| kept.delivered = true);
    }

    /// Says that no more will come, and whether a client may still want what is here.
    pub fn close(&self) -> bool {
        self.kept.send_modify(|kept| kept.closed = Some(Instant::now()));
        let kept = self.kept.borrow();
        kept.count > 0 && !kept.delivered
    }

    pub fn is_stale(&self) -> bool {
        let kept = self.kept.borrow();
        kept.closed.is_some_and(|closed| kept.delivered || closed.elapsed() > KEPT_FOR)
    }
}

impl Kept {
    /// The first event after this one, with its number.
    pub fn after(&self, seen: u64) -> Option<(u64, Bytes)> {
        let next = self.events.iter().find(|(number, ..)| *number > seen);
        next.map(|(number, event, _)| (*number, event.clone()))
    }

    /// Once it is closed: whether this event was its last.
    pub fn ends_with(&self, seen: u64) -> Option<bool> {
        self.closed.map(|_| seen == self.count)
    }
}
