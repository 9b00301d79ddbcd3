//! The events of a legacy request's stream, kept for a client that reconnects with `Last-Event-ID`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use bytes::Bytes;
use serde_json::value::RawValue;
use tokio::sync::watch;

use super::Context;
use super::response::frame;
use crate::base::json::Json;
use crate::identity::Actor;
use crate::model::memory::Reservation;
use crate::pipeline::Gateway;

const MOST_EVENTS: usize = 128;
const KEPT_FOR: Duration = Duration::from_mins(5);

pub struct Backlog {
    serial: u64,
    request: Json,
    /// Whether the client's version expects an empty first event, for its id alone.
    pub primed: bool,
    gateway: Arc<Gateway>,
    actor: Arc<Actor>,
    kept: watch::Sender<Events>,
}

#[derive(Default)]
pub struct Events {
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
        let serial = parts.next()?.parse().ok()?;
        let event = parts.next()?.parse().ok()?;
        let request = serde_json::from_slice(&BASE64.decode(parts.next()?).ok()?).ok()?;
        Some(Self { serial, event, request })
    }
}

impl Backlog {
    pub fn new(context: Context, serial: u64, request: &RawValue, primed: bool) -> Self {
        let gateway = context.gateway.clone();
        let actor = context.actor.clone();
        Self {
            serial,
            request: request.to_owned(),
            primed,
            gateway,
            actor,
            kept: Default::default(),
        }
    }

    /// Frames a message as the next event, and keeps it if there is memory.
    pub fn push(&self, line: &[u8]) -> Bytes {
        let number = self.kept.borrow().count + 1;
        let id = format!("call.{}.{number}.{}", self.serial, BASE64.encode(self.request.get()));
        let event = frame(Some(&id), line);
        let mut memory = self.gateway.reserve_memory(&self.actor);
        self.kept.send_modify(|kept| {
            kept.count = number;
            if kept.events.len() == MOST_EVENTS {
                kept.events.pop_front();
            }
            if memory.grow(line.len()).is_ok() {
                kept.events.push_back((number, event.clone(), memory));
            }
        });
        event
    }

    pub fn follow(&self) -> watch::Receiver<Events> {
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

impl Events {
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
