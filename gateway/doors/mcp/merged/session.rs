//! A legacy client's session at `/mcp`. Each server that it uses gets a session of its own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use http::HeaderMap;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Merged;
use crate::base::json::Json;
use crate::base::random::random_id;
use crate::doors::mcp::signed::Signer;
use crate::doors::mcp::{Context, Rejection, Session};
use crate::model::Subject;
use crate::net::mcp::headers::SESSION;

const MOST_SESSIONS: u64 = 16_384;

/// By id. An id holds all that is needed to take its session up again, so any may be forgotten.
pub struct Sessions(moka::sync::Cache<String, Arc<MergedSession>>);

pub struct MergedSession {
    owner: Subject,
    ticket: Ticket,
    pub ended: CancellationToken,
    pub least_log_level: AtomicUsize,
    /// The servers whose own messages its stream should carry.
    pub used: watch::Sender<BTreeSet<String>>,
}

/// What a session's id says.
#[derive(Serialize, Deserialize)]
struct Ticket {
    nonce: String,
    version: String,
    hello: Json,
}

impl Sessions {
    pub fn new() -> Self {
        let cache = moka::sync::Cache::builder().max_capacity(MOST_SESSIONS);
        Self(cache.time_to_idle(Duration::from_hours(24)).build())
    }
}

impl MergedSession {
    pub fn name(&self) -> &str {
        &self.ticket.nonce
    }

    pub fn join(&self, context: Context) -> Arc<Session> {
        let server = &context.server.name;
        if !self.used.borrow().contains(server) {
            self.used.send_if_modified(|used| used.insert(server.clone()));
        }
        context.part_of(self.name(), &self.ticket.hello, &self.ticket.version)
    }
}

impl Merged<'_> {
    fn signer(&self) -> Signer<'_> {
        Signer { keys: &self.door.keys, actor: self.actor, server: "" }
    }

    /// The id of a new session.
    pub fn open_session(&self, hello: Json, version: &str) -> String {
        let ticket = Ticket { nonce: random_id::<16>(), version: version.into(), hello };
        self.signer().sign("session", &ticket)
    }

    /// Takes up the session that the request names, if it names one.
    pub fn take_up_session(&mut self, headers: &HeaderMap) -> Result<(), Rejection> {
        let Some(id) = headers.get(SESSION) else { return Ok(()) };
        let id = id.to_str().unwrap_or_default();
        let Sessions(sessions) = &self.door.sessions;
        let session = sessions.get(id).or_else(|| {
            let session = MergedSession {
                owner: self.actor.subject().clone(),
                ticket: self.signer().verify("session", id)?,
                ended: CancellationToken::new(),
                least_log_level: AtomicUsize::new(0),
                used: watch::Sender::default(),
            };
            Some(sessions.get_with_by_ref(id, || session.into()))
        });
        let is_live =
            |it: &Arc<MergedSession>| it.owner == *self.actor.subject() && !it.ended.is_cancelled();
        self.session = Some(session.filter(is_live).ok_or_else(Rejection::no_session)?);
        Ok(())
    }
}
