//! One actor's stdio server: started on demand, and shared by all of that actor's requests.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::launch::Launch;
use super::process::Running;
use super::queue;
use super::{Server, unanswered, unreachable};
use crate::base::config::Period;
use crate::base::heavy;
use crate::base::json::{Object, raw};
use crate::identity::Actor;
use crate::model::Delivery;
use crate::model::memory::Reservation;
use crate::model::{Code, Refusal};
use crate::net::mcp::envelope::{Message, Request, number, request_line};
use crate::net::mcp::protocol::{PROGRESS, SUBSCRIPTION, TOOLS_CHANGED};
use crate::pipeline::Authority;

/// A process that lived this long was healthy, and this is the longest pause before a restart.
const HEALTHY_AFTER: Duration = Duration::from_secs(30);

/// Which of a server's unaddressed messages a waiting request takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Logs and requests, which are most likely about it.
    Call,
    /// None.
    Quiet,
    /// None, and it does not keep the process from counting as idle.
    Subscription,
}

#[derive(Default)]
pub struct Supervisor {
    current: tokio::sync::Mutex<Option<Arc<Process>>>,
    /// The actor with its newest credential, with which a confined server's own calls end.
    caller: OnceLock<Arc<ArcSwap<Actor>>>,
    listeners: Arc<Mutex<Listeners>>,
}

/// The actor's open GET streams, which outlast a process.
#[derive(Default)]
struct Listeners {
    streams: Vec<queue::Sender<Message>>,
    /// Requests that came before any client listened.
    undelivered: VecDeque<(Request, Reservation)>,
}

pub struct Process {
    pub name: String,
    pub changes: AtomicU64,
    pub stop: CancellationToken,
    input: queue::Sender<String>,
    /// Empty. It names the actor whose share the queues take.
    memory: Reservation,
    listeners: Arc<Mutex<Listeners>>,
    started: Instant,
    /// How many processes before it crashed in a row.
    crashes: u32,
    state: Mutex<State>,
}

struct State {
    waiters: BTreeMap<u64, (Role, queue::Sender<Message>)>,
    used: Instant,
    crash: Option<(Instant, String)>,
}

/// A request that awaits its response.
pub struct Waiter {
    pub process: Arc<Process>,
    id: u64,
    messages: queue::Receiver<Message>,
    limit: Period,
}

impl Supervisor {
    /// The running process, started if there is none. Starting one is an effect, so it takes an
    /// authority.
    pub async fn process(
        &self,
        server: &Arc<Server>,
        launch: &Launch,
        authority: Authority<'_>,
    ) -> Result<Arc<Process>, Refusal> {
        let caller = authority.actor().map(|actor| {
            let known = self.caller.get_or_init(|| Arc::new(ArcSwap::from_pointee(actor.clone())));
            let last = known.load();
            if last.expires < actor.expires || last.check_unexpired().is_err() {
                known.store(Arc::new(actor.clone()));
            }
            known
        });
        let mut current = self.current.lock().await;
        let crashes = match &*current {
            Some(process) if process.is_alive() => return Ok(process.clone()),
            Some(process) => process.back_off().await?,
            None => 0,
        };
        let runtime = &server.runtime;
        // A process that has just been stopped gives its place back in a moment.
        let slot = runtime.slots.clone().acquire_owned();
        let Ok(Ok(slot)) = tokio::time::timeout(Duration::from_millis(500), slot).await else {
            let most = server.limits().processes;
            let reason = format!("{most} stdio servers are running already (limits.processes).");
            return Err(Refusal::new(Code::Throttled, reason));
        };
        let running =
            launch.command(caller, runtime).and_then(Running::start).map_err(|error| {
                unreachable(format!("The server's command cannot be started: {error}."))
            })?;
        let (input, lines) = queue::channel();
        let now = Instant::now();
        let process = Arc::new(Process {
            name: crate::base::random::random_id::<12>(),
            changes: AtomicU64::new(0),
            stop: runtime.stopped.child_token(),
            input,
            memory: runtime.memory.reserve(authority.actor().map(|actor| actor.principal())),
            listeners: self.listeners.clone(),
            started: now,
            crashes,
            state: Mutex::new(State { waiters: BTreeMap::new(), used: now, crash: None }),
        });
        let life =
            running.supervise(server.clone(), process.clone(), lines, authority.server_output());
        runtime.supervisors.spawn(async move {
            life.await;
            drop(slot);
        });
        Ok(current.insert(process).clone())
    }

    /// Stops the process if it has had nothing to do for this long.
    pub fn stop_if_idle(&self, period: Duration) {
        if let Ok(current) = self.current.try_lock()
            && let Some(process) = &*current
        {
            let state = process.state.lock();
            let busy = state.waiters.values().any(|(role, _)| *role != Role::Subscription);
            if !busy && state.used.elapsed() >= period {
                process.stop.cancel();
            }
        }
    }

    pub fn listen(&self) -> queue::Receiver<Message> {
        let (listener, messages) = queue::channel();
        let mut listeners = self.listeners.lock();
        for (request, memory) in listeners.undelivered.drain(..) {
            if let Some(place) = listener.place_now(0) {
                place.send(Message::Request(request), memory);
            }
        }
        listeners.streams.retain(|listener| !listener.is_closed());
        listeners.streams.push(listener);
        messages
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if let Some(process) = self.current.get_mut() {
            process.stop.cancel();
        }
    }
}

impl Process {
    pub fn is_alive(&self) -> bool {
        !self.stop.is_cancelled()
    }

    /// Waits out a short pause after a crash and refuses during a long one. Counts the crashes.
    async fn back_off(&self) -> Result<u32, Refusal> {
        let Some((when, reason)) = self.state.lock().crash.clone() else { return Ok(0) };
        let earlier = if when - self.started < HEALTHY_AFTER { self.crashes } else { 0 };
        let pause = (Duration::from_millis(250) * (1 << earlier.min(8))).min(HEALTHY_AFTER);
        let left = pause.saturating_sub(when.elapsed());
        if left > Duration::from_secs(1) {
            let times = earlier + 1;
            let left = left.as_secs() + 1;
            return Err(unreachable(format!(
                "The server has failed {times} times in a row, and last it {reason}. It can be \
                 started again in {left} s."
            )));
        }
        tokio::time::sleep(left).await;
        Ok(earlier + 1)
    }

    /// Fails every waiting request.
    pub fn close(&self, crash: Option<String>) {
        self.listeners.lock().undelivered.clear();
        let mut state = self.state.lock();
        state.crash = crash.map(|reason| (Instant::now(), reason));
        self.stop.cancel();
        state.waiters.clear();
    }

    pub async fn write(&self, authority: Authority<'_>, line: String) -> Result<(), Refusal> {
        let place = self
            .input
            .place(line.len())
            .await
            .ok_or_else(|| unreachable("The server has stopped."))?;
        // The line may stay in the queue after its caller has left.
        let mut memory = self.memory.sibling();
        memory.add(line.len());
        authority.mark_sent();
        place.send(line, memory);
        Ok(())
    }

    /// An empty share of its actor's memory.
    pub fn reserve(&self) -> Reservation {
        self.memory.sibling()
    }

    /// Comes before the request is written, so that no response is missed.
    pub fn expect_response(
        self: Arc<Self>,
        id: u64,
        role: Role,
        limit: Period,
    ) -> Result<Waiter, Refusal> {
        let (sender, messages) = queue::channel();
        let mut state = self.state.lock();
        if !self.is_alive() {
            return Err(unreachable("The server has stopped."));
        }
        state.waiters.insert(id, (role, sender));
        drop(state);
        Ok(Waiter { process: self, id, messages, limit })
    }

    /// Hands one of the server's messages to whoever it is for.
    pub async fn route(&self, message: Message, bytes: usize, memory: Reservation) {
        let waiter = match &message {
            Message::Response(response) => response.number(),
            Message::Request(request) => {
                heavy::off_worker(bytes, || self.addressee(request, bytes))
            }
        };
        let waiter = waiter.and_then(|id| self.state.lock().waiters.get(&id).cloned());
        if let Some((_, waiter)) = waiter
            && let Some(place) = waiter.place(bytes).await
        {
            place.send(message, memory);
        }
    }

    /// The waiting request that takes this message. If it is the listeners', they get it here.
    fn addressee(&self, request: &Request, bytes: usize) -> Option<u64> {
        if request.method == TOOLS_CHANGED {
            self.changes.fetch_add(1, Ordering::Relaxed);
        }
        let params = Object::of(&request.params).unwrap_or_default();
        let subscription = params.object("_meta").and_then(|meta| number(meta.get(SUBSCRIPTION)?));
        if subscription.is_some() || request.method == PROGRESS {
            return subscription.or_else(|| number(params.get("progressToken")?));
        }
        let is_broadcast =
            request.method.ends_with("/list_changed") || request.method.ends_with("/updated");
        let state = self.state.lock();
        let newest_call = state.waiters.iter().rfind(|(_, (role, _))| *role == Role::Call);
        if let Some((id, _)) = newest_call.filter(|_| !is_broadcast) {
            return Some(*id);
        }
        drop(state);
        let mut listeners = self.listeners.lock();
        let copy = || {
            let mut memory = self.reserve();
            memory.grow(bytes).ok().map(|()| (request.clone(), memory))
        };
        let tell = |to: &queue::Sender<_>| {
            let room = to.place_now(bytes).and_then(|place| Some((place, copy()?)));
            room.map(|(place, (request, memory))| place.send(Message::Request(request), memory))
                .is_some()
        };
        if request.id.is_none() {
            for listener in &listeners.streams {
                tell(listener);
            }
        } else if !listeners.streams.iter().rev().any(tell)
            && listeners.undelivered.len() < queue::PLACES
        {
            listeners.undelivered.extend(copy());
        }
        None
    }
}

impl Waiter {
    pub async fn send(
        &self,
        authority: Authority<'_>,
        method: &str,
        params: &RawValue,
    ) -> Result<(), Refusal> {
        // Clients' progress tokens may clash just as their ids may.
        let mut object =
            heavy::off_worker(params.get().len(), || Object::of(params)).unwrap_or_default();
        let tracked = object.object("_meta").is_some_and(|m| m.get("progressToken").is_some());
        let retagged = tracked.then(|| {
            object.edit("_meta", |meta| meta.set("progressToken", &self.id));
            raw(&object)
        });
        let line =
            request_line(Some(&raw(&self.id)), method, retagged.as_deref().unwrap_or(params));
        self.process.write(authority, line).await
    }

    pub async fn next(&mut self) -> Result<Message, Refusal> {
        match tokio::time::timeout(self.limit.0, self.messages.recv()).await {
            Ok(Some(message)) => Ok(message),
            Ok(None) => {
                let crash = self.process.state.lock().crash.clone();
                let reason = crash.map_or("was stopped".into(), |(_, reason)| reason);
                Err(unanswered(format!("The server {reason} before it answered.")))
            }
            Err(_) => {
                let reason =
                    format!("The server was silent for {} (limits.first_byte).", self.limit);
                Err(Refusal::new(Code::UpstreamTimeout, reason).with_delivery(Delivery::Unknown))
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut state = self.process.state.lock();
        state.waiters.remove(&self.id);
        state.used = Instant::now();
    }
}
