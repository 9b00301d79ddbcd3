//! What the door remembers of each actor, and of its legacy sessions.
//!
//! A session's id holds all that is needed to take it up again, so any of this may be forgotten.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::{Caller, Outlet};
use crate::base::json::{Json, raw};
use crate::base::random::random_id;
use crate::identity::Actor;
use crate::net::mcp::protocol;
use crate::upstream::mcp::{Connection, Link, Server};

const SESSIONS_PER_ACTOR: usize = 128;
/// A session's id travels in a header.
const LONGEST_HELLO: usize = 1024;

/// The actors that use one server.
pub struct Tenants {
    pub server: Arc<Server>,
    by_actor: Mutex<HashMap<String, (Arc<Tenant>, Instant)>>,
}

pub struct Tenant {
    /// For requests outside a session, and for every request to a stdio server.
    pub link: Arc<Link>,
    /// Whether any came outside a session, and so may rely on the process living on.
    pub sessionless: AtomicBool,
    sessions: Mutex<HashMap<String, (Arc<Session>, Instant)>>,
}

pub struct Session {
    pub link: Arc<Link>,
    pub ended: CancellationToken,
    /// The notifications that say that a list which this client has read has changed.
    pub lists: Mutex<BTreeSet<&'static str>>,
    /// The version that its client was told.
    version: String,
    serial: AtomicU64,
    requests: Mutex<HashMap<u64, Pending>>,
}

/// A request in flight, or one whose client has yet to fetch the end of it.
struct Pending {
    id: Json,
    cancelled: CancellationToken,
    backlog: Arc<Backlog>,
}

/// Keeps a request open to cancellation and resumption.
pub struct Running<'a> {
    session: &'a Session,
    serial: u64,
}

/// What a session's id says.
#[derive(Serialize, Deserialize)]
struct Ticket {
    nonce: String,
    version: String,
    hello: Json,
    /// The version and the session that a legacy HTTP server settled on.
    settled: Option<(String, Option<String>)>,
}

impl Tenants {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, by_actor: Mutex::default() }
    }

    pub fn of(&self, actor: &Actor) -> Arc<Tenant> {
        let mut by_actor = self.by_actor.lock();
        if let Some((tenant, used)) = by_actor.get_mut(&actor.id) {
            *used = Instant::now();
            return tenant.clone();
        }
        let link = Arc::new(Link::new(&self.server));
        let tenant =
            Arc::new(Tenant { link, sessionless: false.into(), sessions: Mutex::default() });
        by_actor.insert(actor.id.clone(), (tenant.clone(), Instant::now()));
        tenant
    }

    pub fn sweep(&self, idle: Duration) {
        self.by_actor.lock().retain(|_, (tenant, used)| {
            tenant.link.stop_if_idle(idle);
            for (session, _) in tenant.sessions.lock().values() {
                session.requests.lock().retain(|_, request| !request.backlog.is_stale());
            }
            if Arc::strong_count(tenant) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < idle
        });
    }
}

impl Caller<'_> {
    /// The link for a session that is about to begin.
    pub fn new_link(self) -> Arc<Link> {
        match self.server.is_stdio() {
            true => self.tenant.link.clone(),
            false => Arc::new(Link::new(self.server)),
        }
    }

    /// Begins a session, and returns its id.
    pub fn open_session(
        self,
        link: Arc<Link>,
        over: &Connection,
        hello: Json,
        version: &str,
    ) -> String {
        let hello = if hello.get().len() <= LONGEST_HELLO {
            hello
        } else {
            let info = protocol::own_info();
            raw(&json!({"protocolVersion": version, "capabilities": {}, "clientInfo": info}))
        };
        let settled = (!over.modern && !self.server.is_stdio()).then(|| {
            (over.version().to_owned(), over.session.as_ref().map(|_| over.name().to_owned()))
        });
        let ticket = Ticket { nonce: random_id::<16>(), version: version.into(), hello, settled };
        let id = self.sign("session", &ticket);
        remember(&mut self.tenant.sessions.lock(), &id, link, ticket.version);
        id
    }

    /// `None` if it is another actor's, made up, or ended.
    pub fn session(self, id: &str) -> Option<Arc<Session>> {
        let mut sessions = self.tenant.sessions.lock();
        if let Some((session, used)) = sessions.get_mut(id) {
            *used = Instant::now();
            return (!session.ended.is_cancelled()).then(|| session.clone());
        }
        let Ticket { version, hello, settled, .. } = self.verify("session", id)?;
        let link = self.new_link();
        link.restore(hello, settled);
        Some(remember(&mut sessions, id, link, version))
    }

    pub async fn end_session(self, session: &Session) {
        session.ended.cancel();
        session.link.hang_up(self.asker()).await;
        let last = self.tenant.sessions.lock().values().all(|(s, _)| s.ended.is_cancelled());
        if last && !self.tenant.sessionless.load(Ordering::Relaxed) {
            self.tenant.link.stop_if_idle(Duration::ZERO);
        }
    }
}

fn remember(
    sessions: &mut HashMap<String, (Arc<Session>, Instant)>,
    id: &str,
    link: Arc<Link>,
    version: String,
) -> Arc<Session> {
    if sessions.len() >= SESSIONS_PER_ACTOR {
        let unused = sessions.iter().filter(|(_, (session, _))| Arc::strong_count(session) == 1);
        if let Some(oldest) = unused.min_by_key(|(_, (_, used))| *used).map(|(id, _)| id.clone()) {
            sessions.remove(&oldest);
        }
    }
    let session = Arc::new(Session {
        link,
        version,
        ended: CancellationToken::new(),
        lists: Mutex::default(),
        // A stream of an earlier life of this session must not be taken for one of this.
        serial: (u64::from_be_bytes(crate::base::random::random()) >> 16).into(),
        requests: Mutex::default(),
    });
    sessions.insert(id.to_owned(), (session.clone(), Instant::now()));
    session
}

impl Session {
    pub fn begin(&self, caller: Caller, id: &RawValue, outlet: &mut Outlet) -> Running<'_> {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let primed = self.version.as_str() >= protocol::LAST_LEGACY;
        let backlog = Arc::new(Backlog::new(caller, serial, id, primed));
        let cancelled = self.ended.child_token();
        outlet.in_session(backlog.clone(), cancelled.clone());
        self.requests.lock().insert(serial, Pending { id: id.to_owned(), cancelled, backlog });
        Running { session: self, serial }
    }

    pub fn cancel(&self, id: &RawValue) {
        for request in self.requests.lock().values().filter(|request| request.id.get() == id.get())
        {
            request.cancelled.cancel();
        }
    }

    pub fn backlog(&self, serial: u64) -> Option<Arc<Backlog>> {
        self.requests.lock().get(&serial).map(|request| request.backlog.clone())
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut requests = self.session.requests.lock();
        if requests.get(&self.serial).is_some_and(|request| !request.backlog.close()) {
            requests.remove(&self.serial);
        }
    }
}
