//! The one way through: identify, describe, decide, hold, record.
//!
//! A door turns its protocol into a [`Call`], asks [`Gateway::admit`], and acts on the answer.

mod held;
mod history;
mod meter;
mod permit;
pub mod recorder;
mod refused;
mod reload;
mod rounds;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::app::Config;
use crate::approval::Holds;
use crate::audit::{self, Log};
use crate::base::rates::Rates;
use crate::freeze::Freezes;
use crate::identity::{Actor, Identity};
use crate::keys::State;
use crate::model::memory::MemoryBudget;
use crate::model::{
    Call, Code, Content, Decided, Disposition, Door, Entry, Event, History, Hold, RecordId,
    Refusal, Reply, Shadow, Verdict,
};
use crate::policy::{Decision, NeedsBody, Rules};
use crate::secrets::Secrets;
use crate::store;
use crate::telemetry::{CallSpan, Step, Telemetry};
pub use held::{Held, Resumable};
pub use permit::Permit;
use refused::Floods;
pub use reload::{LiveRules, RuleSource};

/// The five gates, shared by every door.
pub struct Gateway {
    pub config: Arc<Config>,
    pub state: State,
    pub log: Log,
    pub identity: Identity,
    pub rules: LiveRules,
    pub holds: Arc<Holds>,
    pub freezes: Freezes,
    pub secrets: Arc<Secrets>,
    pub budget: Arc<MemoryBudget>,
    pub telemetry: Arc<Telemetry>,
    /// Work that a shutdown waits for.
    pub tasks: TaskTracker,
    /// Cancelled when a shutdown begins.
    pub stopping: CancellationToken,
    /// Set by `replay --serve`. Every call is then answered from it, and none is forwarded.
    pub playback: std::sync::OnceLock<crate::replay::Playback>,
    rates: Rates,
    floods: Arc<Floods>,
}

/// The pipeline's answer to a call. Every one but `NeedsBody` is already in the log.
pub enum Admission {
    /// Send [`Permit::call`], which may be a stored call rather than the one just made.
    Forward(Permit),
    /// Wait with [`Held::settled`], then pass it to [`Gateway::after_wait`].
    Held(Held),
    /// The call has already run, and this is the reply that its caller missed.
    Stored(Reply),
    /// Buffer the rest of the body and ask again.
    NeedsBody,
    Refused(Refusal),
}

/// A call with its verdict.
struct Judged {
    actor: Arc<Actor>,
    call: Arc<Call>,
    rules: Arc<Rules>,
    time: Timestamp,
    history: History,
    decision: Decision,
    began: Instant,
}

impl Gateway {
    pub async fn start(config: Arc<Config>) -> miette::Result<Arc<Self>> {
        // Mistakes in files are reported before anything is created.
        let secrets = config.secrets()?;
        let issuers = config.issuers()?;
        let telemetry = Telemetry::start()?;
        let state = State::create(&config.store()).await?;
        let log = Log::open(&state, &config.audit, &config.limits);
        let shutdown = crate::base::shutdown::Shutdown::default();
        let rules = match async {
            LiveRules::start(
                config.snapshot(&config.policies())?,
                config.rule_source(),
                &log,
                &shutdown,
            )
            .await
        }
        .await
        {
            Ok(rules) => rules,
            Err(error) => {
                log.seal().await?;
                return Err(error);
            }
        };
        log.maintain(
            &config.audit,
            audit::sinks::CheckpointSinks::new(&config.audit, &config.network())?,
            &shutdown,
        );
        let holds = Holds::new(&state, &log, &config.approval, &config.limits);
        holds.maintain();
        history::maintain(&state.store);
        let limits = &config.limits;
        Ok(Arc::new(Self {
            identity: Identity::new(&state.keys, issuers)?,
            freezes: Freezes::watch(&state.store, limits.commit.0, &shutdown).await?,
            budget: MemoryBudget::new(limits),
            rates: Rates::new(Duration::from_secs(1) / limits.rate.get(), limits.burst.get()),
            floods: Floods::start(&log),
            playback: Default::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            config,
            state,
            log,
            rules,
            holds,
            secrets,
            telemetry,
        }))
    }

    /// Verifies a token. A failure is recorded.
    pub async fn identify(&self, door: Door, token: Option<&str>) -> Result<Arc<Actor>, Refusal> {
        let verified = match token {
            Some(token) => self.identity.verify(token).await,
            None => Err(Refusal::new(Code::Unauthenticated, "The request carries no token.")),
        };
        self.identified(door, verified).await
    }

    /// The same for a client's certificate chain.
    pub async fn identify_certified(
        &self,
        door: Door,
        chain: &[CertificateDer<'_>],
    ) -> Result<Arc<Actor>, Refusal> {
        self.identified(door, self.identity.verify_chain(chain).await).await
    }

    async fn identified(
        &self,
        door: Door,
        verified: Result<Arc<Actor>, Refusal>,
    ) -> Result<Arc<Actor>, Refusal> {
        match verified {
            Ok(actor) => Ok(actor),
            Err(refusal) => Err(self.refuse(door, None, None, refusal).await),
        }
    }

    /// Decides a call and records the decision. Run it to its end, even if the caller leaves:
    /// dropped midway, it may spend an approval on a call that is never sent.
    pub async fn admit(&self, actor: &Arc<Actor>, call: Call) -> Admission {
        match self.receive(actor, call).await {
            Ok(call) => self.pass(actor, call).await,
            Err(answer) => answer,
        }
    }

    /// What comes before policy for every new call. An error is the call's answer.
    async fn receive(&self, actor: &Actor, mut call: Call) -> Result<Arc<Call>, Admission> {
        if let Some(played) = self.played(&call).await {
            return Err(played);
        }
        match self.screen(actor, &call).await.and_then(|()| self.secrets.inspect(actor, &mut call))
        {
            Ok(()) => Ok(Arc::new(call)),
            Err(refusal) => Err(self.refuse_call(actor, &call, refusal).await),
        }
    }

    async fn played(&self, call: &Call) -> Option<Admission> {
        Some(match Box::pin(self.playback.get()?.answer(call)).await {
            crate::replay::Played::Reply(reply) => Admission::Stored(reply),
            crate::replay::Played::NeedsBody => Admission::NeedsBody,
            crate::replay::Played::Refused(refusal) => Admission::Refused(refusal),
        })
    }

    async fn pass(&self, actor: &Arc<Actor>, call: Arc<Call>) -> Admission {
        let judged = match self.judge(actor, call).await {
            Ok(judged) => judged,
            Err(answer) => return answer,
        };
        let recorded = match judged.decision.verdict {
            Verdict::Allow if judged.updates_history() => {
                self.in_time(self.allow_and_mark(judged)).await
            }
            Verdict::Allow => self.allow(judged).await,
            Verdict::Deny => self.deny(judged).await,
            Verdict::Hold => self.in_time(self.hold(judged)).await,
        };
        recorded.unwrap_or_else(|error| Admission::Refused(error.into()))
    }

    /// What must be true of an actor at every call, even inside a tunnel opened long ago.
    async fn screen(&self, actor: &Actor, call: &Call) -> Result<(), Refusal> {
        actor.check_unexpired()?;
        self.identity.confirm(actor).await?;
        self.freezes.check(actor)?;
        actor.check_reach(call)?;
        self.log.has_room(&actor.id)?;
        self.pace(actor)
    }

    fn pace(&self, actor: &Actor) -> Result<(), Refusal> {
        if !self.rates.take(&actor.id) {
            let rate = self.config.limits.rate;
            let reason = format!("This actor makes more than {rate} calls a second (limits.rate).");
            return Err(Refusal::new(Code::Throttled, reason));
        }
        Ok(())
    }

    /// Asks the store only if a label or a budget turns out to matter.
    async fn judge(&self, actor: &Arc<Actor>, call: Arc<Call>) -> Result<Judged, Admission> {
        let (began, rules, time) = (Instant::now(), self.rules.current(), crate::model::now());
        let decision =
            rules.decide(actor, &call, time).map_err(|NeedsBody| Admission::NeedsBody)?;
        let (actor, history) = (actor.clone(), History::default());
        let mut judged = Judged { actor, call, rules, time, history, decision, began };
        if !judged.decision.history_update.is_empty() {
            let recalled = self.in_time(self.recall(&mut judged)).await;
            let recalled = recalled.map_err(|error| Admission::Refused(error.into()))?;
            recalled.map_err(|NeedsBody| Admission::NeedsBody)?;
        }
        Ok(judged)
    }

    async fn allow(&self, judged: Judged) -> store::Result<Admission> {
        let committed = self.log.append(judged.entry(Disposition::Forwarded, None)).await?;
        Ok(Admission::Forward(Permit::new(self, committed, &judged, None)))
    }

    async fn deny(&self, judged: Judged) -> store::Result<Admission> {
        let record = self.log.append(judged.entry(Disposition::Refused, None)).await?.into_record();
        self.observe(&judged, &record, Disposition::Refused, None, None);
        Ok(Admission::Refused(judged.refusal(Code::Denied).recorded(record)))
    }

    fn observe(
        &self,
        judged: &Judged,
        record: &RecordId,
        did: Disposition,
        hold: Option<&str>,
        approved: Option<&Hold>,
    ) -> CallSpan {
        let Judged { actor, call, began, .. } = judged;
        let decided = &judged.decided(did, hold);
        self.telemetry.decided(&Step { actor, call, decided, record, approved, began: *began })
    }

    /// Boxed, so that the many calls that are never held do not carry the state of one that is.
    /// An `async fn` would keep room for its argument all the same.
    fn in_time<T>(
        &self,
        work: impl Future<Output = store::Result<T>>,
    ) -> impl Future<Output = store::Result<T>> {
        store::within(self.config.limits.commit.0, Box::pin(work))
    }

    /// Whether a call could be recorded just now.
    pub fn is_ready(&self) -> bool {
        self.log.is_healthy() && self.freezes.is_current() && !self.stopping.is_cancelled()
    }

    /// Commits what is still queued and closes the log.
    pub async fn seal(&self) -> store::Result<()> {
        self.floods.flush();
        let sealed = self.log.seal().await;
        self.telemetry.flush().await;
        sealed
    }
}

impl Judged {
    fn decided(&self, disposition: Disposition, hold: Option<&str>) -> Decided {
        Decided {
            door: self.call.door(),
            action: self.call.action(),
            resource: self.call.resource().to_owned(),
            effect: self.decision.effect,
            verdict: self.decision.verdict,
            rules: self.decision.rules.clone(),
            snapshot: self.rules.hash().to_owned(),
            engine: crate::policy::ENGINE,
            disposition,
            hold: hold.map(str::to_owned),
            shadow: None,
        }
    }

    /// What the candidate policy says, if it differs and can tell without more of the body.
    fn shadow(&self) -> Option<Shadow> {
        let Self { history, actor, call, time, .. } = self;
        let candidate = self.rules.shadow()?.decide_after(history, actor, call, *time).ok()?;
        let Decision { verdict, rules, .. } = candidate;
        (verdict != self.decision.verdict).then_some(Shadow { verdict, rules })
    }

    fn entry(&self, disposition: Disposition, hold: Option<&str>) -> Entry {
        Entry {
            time: self.time,
            subject: Some(self.actor.subject().clone()),
            event: Event::Decision(Decided {
                shadow: self.shadow(),
                ..self.decided(disposition, hold)
            }),
            content: Some(Content::Call {
                actor: self.actor.principal().clone(),
                call: self.call.clone(),
                history: self.history.clone(),
            }),
        }
    }

    fn refusal(&self, code: Code) -> Refusal {
        self.refusal_because(code, &self.decision.reason)
    }

    fn refusal_because(&self, code: Code, reason: &str) -> Refusal {
        Refusal::new(code, reason).by_rule(self.decision.rules.first().map(String::as_str))
    }
}
