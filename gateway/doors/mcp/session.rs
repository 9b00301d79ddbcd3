//! What the door remembers of each actor, and of its legacy sessions.
//!
//! A session's id holds all that is needed to take it up again, so any of this may be forgotten.

use std::collections::HashSet;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::merged::Listed;
use super::{Context, ResponseWriter};
use crate::base::json::Json;
use crate::base::random::random_id;
use crate::identity::Actor;
use crate::model::Subject;
use crate::net::mcp::protocol;
use crate::upstream::mcp::{Client, Connection, Server};

const SESSIONS_PER_ACTOR: usize = 128;
const MOST_SUBSCRIPTIONS: usize = 1024;

/// The actors that use one server.
pub struct ServerActors {
    pub server: Arc<Server>,
    by_actor: Mutex<HashMap<Subject, (Arc<ActorState>, Instant)>>,
}

pub struct ActorState {
    /// For requests outside a session, and for every request to a stdio server.
    pub client: Arc<Client>,
    /// Whether any came outside a session, and so may rely on the process living on.
    pub sessionless: AtomicBool,
    sessions: Mutex<HashMap<String, (Arc<Session>, Instant)>>,
    /// The resources that the server last listed, by which `/mcp` routes a URI.
    pub resources: Mutex<Option<Arc<Listed>>>,
}

pub struct Session {
    pub client: Arc<Client>,
    pub ended: CancellationToken,
    /// The notifications that say that a list which this client has read has changed.
    pub lists: Mutex<BTreeSet<&'static str>>,
    /// The hashes of the URIs that it was allowed to subscribe to, and so may unsubscribe from.
    subscriptions: Mutex<HashSet<blake3::Hash>>,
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

impl ServerActors {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, by_actor: Mutex::default() }
    }

    pub fn of(&self, actor: &Actor) -> Arc<ActorState> {
        let mut by_actor = self.by_actor.lock();
        if let Some((state, used)) = by_actor.get_mut(actor.subject()) {
            *used = Instant::now();
            return state.clone();
        }
        let client = Arc::new(Client::new(&self.server));
        let state = Arc::new(ActorState {
            client,
            sessionless: false.into(),
            sessions: Mutex::default(),
            resources: Mutex::default(),
        });
        by_actor.insert(actor.subject().clone(), (state.clone(), Instant::now()));
        state
    }

    /// The part of a session at `/mcp` that this server has, if it has been used in it.
    pub fn part_of(&self, actor: &Actor, name: &str) -> Option<(Arc<ActorState>, Arc<Session>)> {
        let state = self.by_actor.lock().get(actor.subject())?.0.clone();
        let session = state.sessions.lock().get(name)?.0.clone();
        Some((state, session))
    }

    pub fn sweep(&self, idle: Duration) {
        self.by_actor.lock().retain(|_, (state, used)| {
            state.client.stop_if_idle(idle);
            for (session, _) in state.sessions.lock().values() {
                session.requests.lock().retain(|_, request| !request.backlog.is_stale());
            }
            if Arc::strong_count(state) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < idle
        });
    }
}

impl Context<'_> {
    /// The client for a session that is about to begin.
    pub fn new_client(self) -> Arc<Client> {
        match self.server.is_stdio() {
            true => self.state.client.clone(),
            false => Arc::new(Client::new(self.server)),
        }
    }

    /// Begins a session, and returns its id.
    pub fn open_session(
        self,
        client: Arc<Client>,
        connection: Option<&Connection>,
        hello: Json,
        version: &str,
    ) -> String {
        let settled = connection
            .filter(|connection| !connection.era.is_modern() && !self.server.is_stdio())
            .map(|connection| {
                (
                    connection.version().to_owned(),
                    connection.session.as_ref().map(|_| connection.name().to_owned()),
                )
            });
        let ticket = Ticket { nonce: random_id::<16>(), version: version.into(), hello, settled };
        let id = self.sign("session", &ticket);
        remember(&mut self.state.sessions.lock(), &id, client, ticket.version);
        id
    }

    /// `None` if it is another actor's, made up, or ended.
    pub fn session(self, id: &str) -> Option<Arc<Session>> {
        let mut sessions = self.state.sessions.lock();
        if let Some((session, used)) = sessions.get_mut(id) {
            *used = Instant::now();
            return (!session.ended.is_cancelled()).then(|| session.clone());
        }
        let Ticket { version, hello, settled, .. } = self.verify("session", id)?;
        let client = self.new_client();
        client.restore(hello, settled);
        Some(remember(&mut sessions, id, client, version))
    }

    /// This server's part of a session at `/mcp`. The server hears `hello` when it is first needed.
    pub fn part_of(self, name: &str, hello: &RawValue, version: &str) -> Arc<Session> {
        let mut sessions = self.state.sessions.lock();
        if let Some((session, used)) = sessions.get_mut(name) {
            *used = Instant::now();
            return session.clone();
        }
        let client = self.new_client();
        client.restore(hello.to_owned(), None);
        remember(&mut sessions, name, client, version.into())
    }

    pub async fn end_session(self, session: &Session) {
        session.ended.cancel();
        session.client.end_session(self.requester()).await;
        let last = self.state.sessions.lock().values().all(|(s, _)| s.ended.is_cancelled());
        if last && !self.state.sessionless.load(Ordering::Relaxed) {
            self.state.client.stop_if_idle(Duration::ZERO);
        }
    }
}

fn remember(
    sessions: &mut HashMap<String, (Arc<Session>, Instant)>,
    id: &str,
    client: Arc<Client>,
    version: String,
) -> Arc<Session> {
    if sessions.len() >= SESSIONS_PER_ACTOR {
        let unused = sessions.iter().filter(|(_, (session, _))| Arc::strong_count(session) == 1);
        if let Some(oldest) = unused.min_by_key(|(_, (_, used))| *used).map(|(id, _)| id.clone()) {
            sessions.remove(&oldest);
        }
    }
    let session = Arc::new(Session {
        client,
        version,
        ended: CancellationToken::new(),
        lists: Mutex::default(),
        subscriptions: Mutex::default(),
        // A stream of an earlier life of this session must not be taken for one of this.
        serial: (u64::from_be_bytes(crate::base::random::random()) >> 16).into(),
        requests: Mutex::default(),
    });
    sessions.insert(id.to_owned(), (session.clone(), Instant::now()));
    session
}

impl Session {
    pub fn begin(
        &self,
        context: Context,
        id: &RawValue,
        writer: &mut ResponseWriter,
    ) -> Running<'_> {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let primed = self.version.as_str() >= protocol::LAST_LEGACY;
        let backlog = Arc::new(Backlog::new(context, serial, id, primed));
        let cancelled = self.ended.child_token();
        writer.in_session(backlog.clone(), cancelled.clone());
        self.requests.lock().insert(serial, Pending { id: id.to_owned(), cancelled, backlog });
        Running { session: self, serial }
    }

    pub fn subscribe(&self, uri: &str) {
        let mut subscriptions = self.subscriptions.lock();
        if subscriptions.len() < MOST_SUBSCRIPTIONS {
            subscriptions.insert(blake3::hash(uri.as_bytes()));
        }
    }

    /// Says whether it was subscribed.
    pub fn unsubscribe(&self, uri: &str) -> bool {
        self.subscriptions.lock().remove(&blake3::hash(uri.as_bytes()))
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
