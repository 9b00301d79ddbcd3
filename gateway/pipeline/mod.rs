//! The one way through: identify, describe, decide, hold, record.
//!
//! A door turns its protocol into a [`Call`] and asks [`Gateway::admit`]. It gets a [`Permit`], a
//! stored reply or a [`Refusal`]. All waiting, revoking and ending happens here.

mod authority;
mod caller;
mod decide;
mod ending;
mod flow;
mod group;
mod holds;
mod identify;
mod ledger;
mod meter;
mod nonces;
mod permit;
mod playback;
mod progress;
mod record;
mod recorder;
mod refused;
mod reload;
mod runs;
mod server_output;
mod unattended;

#[cfg(test)]
mod tests;
mod upkeep;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{broadcast, watch};

use crate::approval::{self, Holds};
use crate::audit::Log;
use crate::base::heavy::{self, Turn};
use crate::base::limits::Limits;
use crate::base::rates::Rates;
use crate::base::shutdown::Shutdown;
use crate::freeze::Freezes;
use crate::identity::{Actor, Identity};
use crate::keys::MARKERS;
use crate::model::memory::{MemoryBudget, Reservation};
use crate::model::run::HoldNotice;
use crate::model::{Call, Hold, Refusal, Reply};
use crate::policy::Rules;
use crate::secrets::Redactor;
use crate::secrets::Secrets;
use crate::store;
use crate::telemetry::Telemetry;
pub use authority::{Authority, Clearance, Operator};
pub use caller::{Caller, NoCaller, Presence, Waiting};
use group::GroupQueue;
pub use holds::{Resumable, Round};
pub use identify::Credential;
pub use permit::Permit;
pub use playback::{Played, Recording};
use record::Step;
use refused::RefusalCounts;
pub use reload::{LiveRules, RuleFiles, RuleSource};
pub use server_output::ServerOutput;
use tokio::sync::Semaphore;

const HISTORY_READERS: usize = 4;

/// What a [`Gateway`] is made of.
pub struct Parts {
    pub limits: Limits,
    pub approval: approval::Config,
    pub identity: Identity,
    pub rules: LiveRules,
    pub holds: Arc<Holds>,
    pub freezes: Freezes,
    pub secrets: Arc<Secrets>,
    pub log: Log,
    pub memory: Arc<MemoryBudget>,
    pub telemetry: Arc<Telemetry>,
    pub shutdown: Shutdown,
    /// A past run that answers every call, so that none is forwarded.
    pub recording: Option<Arc<dyn Recording>>,
}

/// The five gates, shared by every door.
pub struct Gateway {
    parts: Parts,
    rates: Rates,
    refusals: RefusalCounts,
    redactor: Redactor,
    groups: GroupQueue,
    memories: flow::Memories,
    /// For calls that read their history alone. More than that share a group's reading.
    history_readers: Semaphore,
    /// Word of each hold that a run's call is told of.
    holds_of_runs: broadcast::Sender<(String, HoldNotice)>,
}

/// A call that may go on. Its decision is already in the log.
pub enum Admitted {
    /// Send [`Permit::call`], which may be a stored call rather than the one just made.
    Forward(Permit),
    /// The call has already run, and this is the reply that its caller missed.
    Stored(Reply),
}

/// What a call relies on besides policy.
#[derive(Clone)]
enum Basis {
    New,
    /// The gateway makes it for the actor, and nobody is to be asked to approve it.
    Unattended,
    /// It is the stored call of this hold, which its caller named by id.
    Resumed(Box<Hold>),
    /// It continues an approved call.
    Round(Arc<Round>),
    /// It continues a call that needed no approval, and that budgets were charged for.
    PaidRound,
}

impl Gateway {
    pub async fn start(parts: Parts) -> store::Result<Arc<Self>> {
        let limits = &parts.limits;
        let rates = Rates::new(Duration::from_secs(1) / limits.rate.get(), limits.burst.get());
        let redactor = Redactor(parts.log.state().keys.root().mac(MARKERS));
        let gateway = Arc::new(Self {
            redactor,
            parts,
            rates,
            refusals: RefusalCounts::new(),
            groups: GroupQueue::default(),
            memories: Default::default(),
            history_readers: Semaphore::new(HISTORY_READERS),
            holds_of_runs: broadcast::Sender::new(64),
        });
        gateway.add_missing_call_keys().await?;
        gateway.start_upkeep();
        Ok(gateway)
    }

    /// Decides a call, waits for its approval if it needs one, and records the decision.
    pub fn admit(
        self: &Arc<Self>,
        actor: &Arc<Actor>,
        call: Call,
        caller: &mut impl Caller,
    ) -> impl Future<Output = Result<Admitted, Refusal>> {
        self.pass(actor, call, Basis::New, caller)
    }

    /// The same for a call of the gateway's own making, which is refused where it would be held.
    pub async fn admit_unless_held(
        self: &Arc<Self>,
        actor: &Arc<Actor>,
        call: Call,
    ) -> Result<Admitted, Refusal> {
        self.pass(actor, call, Basis::Unattended, &mut NoCaller).await
    }

    async fn pass(
        self: &Arc<Self>,
        actor: &Arc<Actor>,
        call: Call,
        basis: Basis,
        caller: &mut impl Caller,
    ) -> Result<Admitted, Refusal> {
        if let Some(recording) = &self.parts.recording {
            return Box::pin(self.play(&**recording, actor, call, caller)).await;
        }
        self.confirm_identity(actor, &call).await?;
        let call = self.whole_if_needed(actor, call, caller).await?;
        // One turn covers both steps, so that a body is decoded once and then let go.
        let (mut call, mut turn) = self.describe(actor, call).await?;
        let mut has_waited = false;
        loop {
            let decided = self.decide(actor, &call, &basis, &turn).await?;
            call.release_large_reading();
            drop(turn);
            let step = match decided {
                Some(decided) => self.record(decided, &basis).await?,
                None => Step::NeedsBody,
            };
            match step {
                Step::Done(answer) => return answer,
                Step::NeedsBody => {
                    let whole = Box::pin(self.read_whole(actor, &call, caller)).await?;
                    // Time has passed, in which the actor may have been frozen.
                    self.confirm_identity(actor, &whole).await?;
                    (call, turn) = self.describe(actor, whole).await?;
                }
                Step::Outdated => turn = Turn::take(&actor.id, call.decoded_weight()).await,
                Step::Held(held) => {
                    self.tell_run(actor, &held.refusal);
                    call.release_reading();
                    if has_waited || !Box::pin(self.wait_for_votes(&held, caller)).await {
                        return Err(held.refusal);
                    }
                    has_waited = true;
                    self.confirm_identity(actor, &call).await?;
                    turn = Turn::take(&actor.id, call.decoded_weight()).await;
                }
            }
        }
    }

    /// Adds the call's findings, and refuses it if it carries a secret that must not leave.
    async fn describe(&self, actor: &Actor, mut call: Call) -> Result<(Arc<Call>, Turn), Refusal> {
        let turn = Turn::take(&actor.id, call.decoded_weight()).await;
        // A freeze may have come while it waited.
        let is_free =
            if turn.bytes() < heavy::LARGE { Ok(()) } else { self.parts.freezes.check(actor) };
        match is_free.and_then(|()| turn.run(|| self.inspect(actor, &mut call))) {
            Ok(()) => Ok((Arc::new(call), turn)),
            Err(refusal) => {
                drop(turn);
                call.release_reading();
                Err(self.refuse_call(actor, &call, refusal).await)
            }
        }
    }

    /// Takes the secrets out of a prompt, where others' findings are only noted.
    fn inspect(&self, actor: &Actor, call: &mut Call) -> Result<(), Refusal> {
        let secrets = &self.parts.secrets;
        let inspected = secrets.inspect(actor, call);
        let is_clean = inspected.is_ok() && call.findings().is_empty();
        if !is_clean
            && self.rules().model_api(call).is_some()
            && let Call::Http(http) = call
            && self.redactor.redact(http, self.limits().body.0)
        {
            return secrets.inspect(actor, call);
        }
        inspected
    }

    /// Nothing can be taken out of a prompt that streams past, and no such body can be signed.
    async fn whole_if_needed(
        &self,
        actor: &Actor,
        call: Call,
        caller: &mut impl Caller,
    ) -> Result<Call, Refusal> {
        let is_needed =
            || self.rules().model_api(&call).is_some() || self.secrets().signs_body(actor, &call);
        match call.is_streamed() && is_needed() {
            true => Box::pin(self.read_whole(actor, &call, caller)).await,
            false => Ok(call),
        }
    }

    async fn read_whole(
        &self,
        actor: &Actor,
        call: &Call,
        caller: &mut impl Caller,
    ) -> Result<Call, Refusal> {
        match self.unless_frozen(actor, pin!(caller.read_whole(call))).await {
            Ok(whole) => Ok(whole),
            Err(refusal) => Err(self.refuse_call(actor, call, refusal).await),
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.parts.limits
    }

    pub fn is_playback(&self) -> bool {
        self.parts.recording.is_some()
    }

    pub fn secrets(&self) -> &Arc<Secrets> {
        &self.parts.secrets
    }

    pub fn shutdown(&self) -> &Shutdown {
        &self.parts.shutdown
    }

    /// The rules in force, for showing an agent only what it could be allowed.
    pub fn rules(&self) -> Arc<Rules> {
        self.parts.rules.current()
    }

    pub fn watch_rules(&self) -> watch::Receiver<Arc<Rules>> {
        self.parts.rules.subscribe()
    }

    /// An empty share of the memory for bodies, to grow as bytes arrive.
    pub fn reserve_memory(&self, actor: &Actor) -> Reservation {
        self.parts.memory.reserve(Some(actor.principal()))
    }

    /// Reads a body, unless a freeze comes first and frees what it holds.
    pub async fn unless_frozen<T>(
        &self,
        actor: &Actor,
        read: Pin<&mut impl Future<Output = Result<T, Refusal>>>,
    ) -> Result<T, Refusal> {
        tokio::select! {
            biased;
            done = read => done,
            refusal = async { Box::pin(self.parts.freezes.revoked(actor)).await } => Err(refusal),
        }
    }

    /// Whether a call could be recorded just now, or why not.
    pub fn readiness(&self) -> Result<(), &'static str> {
        let Parts { log, freezes, shutdown, .. } = &self.parts;
        if shutdown.draining().is_cancelled() {
            return Err("stopping");
        }
        if !freezes.is_current() {
            return Err("cannot read the store");
        }
        log.fault().map_or(Ok(()), Err)
    }

    /// Gives up on `work` after `limits.commit`.
    ///
    /// Boxed, so that the many calls that never ask the store do not carry the state of one that
    /// does. An `async fn` would keep room for its argument all the same.
    fn in_time<T>(
        &self,
        work: impl Future<Output = store::Result<T>>,
    ) -> impl Future<Output = store::Result<T>> {
        store::within(self.limits().commit.0, Box::pin(work))
    }

    fn store(&self) -> &store::Store {
        &self.parts.log.state().store
    }
}
