//! What the log keeps of a body that streams past.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::{Gateway, Permit};
use crate::model::memory::Reservation;
use crate::model::{Capture, Captured};
use crate::secrets::is_text;

/// A body this small is kept without asking the budget.
const FREE: usize = 64 << 10;

/// Hashes all of a body, and keeps the start of text while the memory budget lasts.
pub struct Kept<'a> {
    all: Capture,
    start: Vec<u8>,
    most: usize,
    /// Whether the first bytes decide that it is text.
    unsure: bool,
    gateway: &'a Gateway,
    agent: &'a str,
    room: Option<Reservation>,
}

impl<'a> Kept<'a> {
    pub fn text(gateway: &'a Gateway, permit: &'a Permit, headers: &HeaderMap) -> Self {
        let is_text = headers.contains_key(CONTENT_TYPE) && is_text(headers);
        Self {
            all: Capture::default(),
            start: Vec::new(),
            most: gateway.config.limits.content.0,
            unsure: !is_text,
            gateway,
            agent: &permit.actor().agent,
            room: None,
        }
    }

    /// For an approved call's reply, which its caller may come back for.
    pub fn whole(self) -> Self {
        Self { most: self.gateway.config.limits.body.0, unsure: false, ..self }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.all.push(chunk);
        if !chunk.is_empty() && std::mem::take(&mut self.unsure) && !is_utf8(chunk) {
            self.most = 0;
        }
        let part = chunk.get(..self.most - self.start.len()).unwrap_or(chunk);
        if !part.is_empty() && self.start.len() + part.len() > FREE {
            let room = self.room.get_or_insert_with(|| self.gateway.budget.reserve(self.agent));
            if room.grow(part.len()).is_err() {
                self.most = self.start.len();
                return;
            }
        }
        self.start.extend_from_slice(part);
    }

    pub fn finish(self) -> Captured {
        self.all.finish(self.start)
    }
}

/// Whether these could be the first bytes of UTF-8 text.
fn is_utf8(start: &[u8]) -> bool {
    !start.contains(&0)
        && str::from_utf8(start).err().is_none_or(|error| error.error_len().is_none())
}
