//! The rules in force, reloaded when their files change or on SIGHUP.

use std::sync::Arc;
use std::time::Duration;

use miette::{IntoDiagnostic, Result, WrapErr};
use parking_lot::Mutex;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::audit::Log;
use crate::base::config::plain;
use crate::base::shutdown::Shutdown;
use crate::base::text;
use crate::model::Entry;
use crate::policy::{Problem, Rules, Snapshot};

const POLL: Duration = Duration::from_secs(1);

/// A change must stand this long, so that a file caught half written is not put in force.
const SETTLE: Duration = Duration::from_millis(300);

/// Reads the rules from disk again, given those in force.
pub type RuleSource = Arc<dyn Fn(&Snapshot) -> Result<RuleFiles> + Send + Sync>;

#[derive(Clone, PartialEq)]
pub struct RuleFiles {
    pub rules: Snapshot,
    /// What the rules must be proved to stay within.
    pub ceiling: Option<Snapshot>,
}

#[derive(Clone)]
pub struct LiveRules {
    current: watch::Receiver<Arc<Rules>>,
    error: Arc<Mutex<Option<String>>>,
}

struct Watcher {
    source: RuleSource,
    log: Log,
    current: watch::Sender<Arc<Rules>>,
    error: Arc<Mutex<Option<String>>>,
    /// The one that the rules in force were proved against.
    ceiling: Option<Snapshot>,
    /// What was on disk when it was last found to be wrong.
    rejected: Option<OnDisk>,
}

/// The files, or why they cannot be read.
type OnDisk = Result<RuleFiles, String>;

impl LiveRules {
    /// Loads the rules, records them, and starts watching their files.
    pub async fn start(
        files: RuleFiles,
        source: RuleSource,
        log: &Log,
        shutdown: &Shutdown,
    ) -> Result<Self> {
        let hangups = signal(SignalKind::hangup()).into_diagnostic()?;
        let ceiling = files.ceiling.clone();
        let rules = spawn_blocking(|| load(files)).await.into_diagnostic()??;
        log.record_rules(&rules).await?;
        let (sender, current) = watch::channel(rules);
        let error = Arc::<Mutex<_>>::default();
        let watcher = Watcher {
            source,
            log: log.clone(),
            current: sender,
            error: error.clone(),
            ceiling,
            rejected: None,
        };
        shutdown.spawn_loop(watcher.run(hangups, shutdown.clone()));
        Ok(Self { current, error })
    }

    pub fn current(&self) -> Arc<Rules> {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Rules>> {
        let mut receiver = self.current.clone();
        receiver.mark_unchanged();
        receiver
    }

    /// Why the files on disk are not the rules in force, after a bad reload.
    pub fn load_error(&self) -> Option<String> {
        self.error.lock().clone()
    }
}

impl Watcher {
    async fn run(mut self, mut hangups: Signal, shutdown: Shutdown) {
        loop {
            let asked = tokio::select! {
                _ = hangups.recv() => true,
                goes_on = shutdown.pause(POLL) => if goes_on { false } else { return },
            };
            let found = self.read().await;
            let is_in_force = |it: &RuleFiles| {
                it.rules == *self.current.borrow().snapshot() && it.ceiling == self.ceiling
            };
            if found.as_ref().is_ok_and(is_in_force) {
                self.rejected = None;
                if self.error.lock().take().is_some() || asked {
                    tracing::info!("rules reloaded, and unchanged");
                }
            } else if asked || (self.rejected.as_ref() != Some(&found) && self.stands(&found).await)
            {
                self.reload(found).await;
            }
        }
    }

    async fn stands(&self, found: &OnDisk) -> bool {
        tokio::time::sleep(SETTLE).await;
        self.read().await == *found
    }

    async fn read(&self) -> OnDisk {
        let source = self.source.clone();
        let rules = self.current.borrow().clone();
        off_thread(move || source(rules.snapshot())).await
    }

    async fn reload(&mut self, found: OnDisk) {
        let compiled = match found.clone() {
            Ok(files) => off_thread(|| load(files)).await,
            Err(error) => Err(error),
        };
        let rules = match compiled {
            Ok(rules) => rules,
            Err(error) => {
                *self.error.lock() = Some(error.clone());
                self.rejected = Some(found);
                self.log.enqueue(Entry::admin("rules_rejected", None, None));
                return tracing::error!(
                    "the old rules stay in force, since the new are wrong:\n{error}"
                );
            }
        };
        // No call may be decided by rules that replay could not find. The next poll tries again.
        if let Err(error) = self.log.record_rules(&rules).await {
            *self.error.lock() = Some(format!("The new rules could not be recorded: {error}"));
            return tracing::error!("the old rules stay in force, since {error}");
        }
        let hash = rules.hash().to_owned();
        let count = rules.count();
        self.current.send_replace(rules);
        self.ceiling = found.ok().and_then(|files| files.ceiling);
        (self.rejected, *self.error.lock()) = (None, None);
        tracing::info!(rules = count, snapshot = hash, "rules reloaded");
    }
}

fn load(files: RuleFiles) -> Result<Arc<Rules>> {
    let rules = Rules::load(files.rules)?;
    if let Some(ceiling) = files.ceiling {
        rules.check_within(&Rules::load(ceiling).wrap_err("the ceiling does not load")?)?;
    }
    for Problem { id, message, remedy, .. } in rules.warnings() {
        tracing::warn!("{}", text::line(&format!("{id}: {message}. {remedy}")));
    }
    // Made now, so that no agent's list waits for it.
    rules.directory();
    Ok(Arc::new(rules))
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, String> {
    spawn_blocking(work).await.into_diagnostic().flatten().map_err(|error| plain(&error))
}
