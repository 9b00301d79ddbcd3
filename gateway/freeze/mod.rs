//! Freezes: an operator stops an actor, an agent or everything, on every replica.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::approval::Holds;
use crate::audit::Log;
use crate::base::shutdown::Shutdown;
use crate::base::text;
use crate::model::{Code, Entry, Principal, Refusal, Scope};
use crate::store::activity::{self, runs::RunFilter};
use crate::store::{self, Store};

/// The result of a freeze.
#[derive(Serialize, Deserialize)]
pub struct Frozen {
    pub voided: usize,
    /// The log shows no call under its name, which may be mistyped.
    pub unseen: bool,
}

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum FreezeError {
    #[error("no actor or agent has such a name: it is empty, too long or has invisible characters")]
    BadName,
    #[error("there is no freeze of {0}")]
    #[diagnostic(help("`tollhouse freezes` lists those in force."))]
    NotFrozen(Scope),
    #[error(transparent)]
    Store(#[from] store::Error),
}

/// What is frozen, as last read from the store.
#[derive(Clone)]
pub struct Freezes(watch::Receiver<FreezeState>);

#[derive(PartialEq)]
enum FreezeState {
    Frozen(HashSet<Scope>),
    /// The store has been silent for so long that a freeze may have been missed.
    Lost,
}

impl Freezes {
    /// Every gateway learns of a freeze within this time, and one query.
    pub const POLL: Duration = Duration::from_millis(200);
    const PROPAGATION_DELAY: Duration = Duration::from_secs(1);

    /// `timeout` is how long the store may stay silent before open streams are cut.
    pub async fn watch(
        store: &Store,
        timeout: Duration,
        shutdown: &Shutdown,
    ) -> store::Result<Self> {
        let read = |store: Store| async move {
            let scopes = store::freezes::all(&store).await?.into_iter().map(|f| f.scope);
            store::Result::Ok(FreezeState::Frozen(scopes.collect()))
        };
        let (sender, receiver) = watch::channel(read(store.clone()).await?);
        let store = store.clone();
        shutdown.spawn_until_finished(async move {
            let mut last_read = Instant::now();
            while !sender.is_closed() {
                tokio::time::sleep(Self::POLL).await;
                let known = match store::within(timeout, read(store.clone())).await {
                    Ok(known) => {
                        last_read = Instant::now();
                        known
                    }
                    Err(_) if last_read.elapsed() >= timeout => FreezeState::Lost,
                    Err(_) => continue,
                };
                if *sender.borrow() != known {
                    sender.send_replace(known);
                }
            }
        });
        Ok(Self(receiver))
    }

    pub fn check(&self, actor: &Principal) -> Result<(), Refusal> {
        self.0.borrow().check(actor)
    }

    pub fn scopes(&self) -> Vec<Scope> {
        match &*self.0.borrow() {
            FreezeState::Frozen(scopes) => scopes.iter().cloned().collect(),
            FreezeState::Lost => Vec::new(),
        }
    }

    /// Whether the store answers.
    pub fn is_current(&self) -> bool {
        *self.0.borrow() != FreezeState::Lost
    }

    /// Resolves when the actor's open streams must be cut. Safe to cancel.
    pub async fn revoked(&self, actor: &Principal) -> Refusal {
        let mut known = self.0.clone();
        loop {
            if let Err(refusal) = known.borrow_and_update().check(actor) {
                return refusal;
            }
            if known.changed().await.is_err() {
                return lost();
            }
        }
    }
}

impl FreezeState {
    fn check(&self, actor: &Principal) -> Result<(), Refusal> {
        let Self::Frozen(frozen) = self else { return Err(lost()) };
        if frozen.is_empty() {
            return Ok(());
        }
        [Scope::Actor(actor.id.clone()), Scope::Agent(actor.agent.clone()), Scope::Everything]
            .into_iter()
            .find(|scope| frozen.contains(scope))
            .map_or(Ok(()), |scope| {
                Err(Refusal::new(Code::Frozen, format!("A freeze covers {scope}")))
            })
    }
}

fn lost() -> Refusal {
    Refusal::new(Code::Unavailable, "The gateway has lost its store.")
}

/// Drops the spaces that come with a pasted name, and refuses one that nothing can have.
pub fn checked(mut scope: Scope) -> Result<Scope, FreezeError> {
    if let Scope::Actor(name) | Scope::Agent(name) = &mut scope {
        *name = name.trim().into();
        if name.is_empty() || name.len() > 2048 || name.chars().any(text::is_hidden) {
            return Err(FreezeError::BadName);
        }
    }
    Ok(scope)
}

/// Freezes a scope and voids its holds. Returns once every gateway has had time to read it.
pub async fn freeze(log: &Log, holds: &Holds, scope: &Scope, by: &str) -> store::Result<Frozen> {
    let mut batch = log.begin().await?;
    store::freezes::add(batch.connection(), scope, by).await?;
    batch.push(Entry::admin("freeze", Some(by), Some(&scope.to_string())));
    let mut voided = holds.void(&mut batch, scope, by).await?;
    batch.commit().await?;

    // A gateway that had not yet read it may have opened more.
    tokio::time::sleep(Freezes::PROPAGATION_DELAY).await;
    let mut batch = log.begin().await?;
    voided += holds.void(&mut batch, scope, by).await?;
    batch.commit().await?;

    let store = &log.state().store;
    let has_run = async |filter: RunFilter<'_>| {
        let look = async {
            activity::update(store).await?;
            store::Result::Ok(!filter.newest(&mut *store.connection().await?, 1).await?.is_empty())
        };
        // A long recount must not keep the answer waiting.
        tokio::time::timeout(std::time::Duration::from_secs(2), look).await.unwrap_or(Ok(true))
    };
    let is_seen = match scope {
        Scope::Actor(actor) => has_run(RunFilter { actor, ..RunFilter::default() }).await,
        Scope::Agent(agent) => has_run(RunFilter { agent, ..RunFilter::default() }).await,
        Scope::Everything => Ok(true),
    };
    // The freeze stands, whether or not this hint can be had.
    Ok(Frozen { voided, unseen: matches!(is_seen, Ok(false)) })
}

/// Lifts a freeze, and gives every gateway time to learn of it.
pub async fn thaw(log: &Log, scope: &Scope, by: &str) -> Result<(), FreezeError> {
    let mut batch = log.begin().await?;
    if !store::freezes::remove(batch.connection(), scope).await? {
        return Err(FreezeError::NotFrozen(scope.clone()));
    }
    batch.push(Entry::admin("thaw", Some(by), Some(&scope.to_string())));
    batch.commit().await?;
    tokio::time::sleep(Freezes::PROPAGATION_DELAY).await;
    Ok(())
}
