//! The rules in force, reloaded when their files change or on SIGHUP.

use std::sync::Arc;
use std::time::Duration;

use miette::{GraphicalReportHandler, GraphicalTheme, IntoDiagnostic, Report, Result};
use parking_lot::Mutex;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::snapshot::{check_effects, rule_files};
use super::{Rules, Settings, Snapshot};
use crate::audit::{Entry, Log};
use crate::config::Config;

const POLL: Duration = Duration::from_secs(1);

/// A change must stand this long, so that a file caught half written is not put in force.
const SETTLE: Duration = Duration::from_millis(300);

pub struct LiveRules {
    current: watch::Receiver<Arc<Rules>>,
    error: Arc<Mutex<Option<String>>>,
    _watcher: AbortOnDropHandle<()>,
}

struct Watcher {
    config: Arc<Config>,
    log: Log,
    current: watch::Sender<Arc<Rules>>,
    error: Arc<Mutex<Option<String>>>,
    /// What was on disk when it was last found to be wrong.
    rejected: Option<OnDisk>,
}

/// The files, or why they cannot be read.
type OnDisk = Result<Snapshot, String>;

impl LiveRules {
    /// Loads the rules, records them, and starts watching their files.
    pub async fn start(config: &Arc<Config>, log: &Log) -> Result<Self> {
        let hangups = signal(SignalKind::hangup()).into_diagnostic()?;
        let rules = Rules::compile(Snapshot::read(config, &config.policies())?)?;
        log.record_rules(rules.snapshot()).await?;
        let (sender, current) = watch::channel(Arc::new(rules));
        let (config, log, error) = (config.clone(), log.clone(), Arc::<Mutex<_>>::default());
        let watcher =
            Watcher { config, log, current: sender, error: error.clone(), rejected: None };
        let watcher = AbortOnDropHandle::new(tokio::spawn(watcher.run(hangups)));
        Ok(Self { current, error, _watcher: watcher })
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
    async fn run(mut self, mut hangups: Signal) {
        loop {
            let asked = tokio::time::timeout(POLL, hangups.recv()).await.is_ok();
            let found = self.read().await;
            if found.as_ref() == Ok(self.current.borrow().snapshot()) {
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
        let (running, rules) = (self.config.clone(), self.current.borrow().clone());
        let read = move || {
            // Of the config, only `[[effect]]` takes effect without a restart.
            let config = Config::load(running.file())?;
            let effects = Settings::of(&config).effects;
            if effects != rules.snapshot.settings.effects {
                check_effects(&config)?;
            }
            let settings = Settings { effects, ..rules.snapshot.settings };
            Ok(Snapshot { files: rule_files(&running.policies())?, settings })
        };
        off_thread(read).await
    }

    async fn reload(&mut self, found: OnDisk) {
        let compiled = match found.clone() {
            Ok(snapshot) => off_thread(|| Rules::compile(snapshot)).await,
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
        if let Err(error) = self.log.record_rules(rules.snapshot()).await {
            *self.error.lock() = Some(format!("The new rules could not be recorded: {error}"));
            return tracing::error!("the old rules stay in force, since {error}");
        }
        let (hash, count) = (rules.hash.clone(), rules.rules.len());
        self.current.send_replace(Arc::new(rules));
        (self.rejected, *self.error.lock()) = (None, None);
        tracing::info!(rules = count, snapshot = hash, "rules reloaded");
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, String> {
    spawn_blocking(work).await.into_diagnostic().flatten().map_err(|error| plain(&error))
}

/// A report with its file and line, but with no colours and none of the lines around it, which
/// in the config may hold secrets.
pub(super) fn plain(report: &Report) -> String {
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme::none());
    let mut text = String::new();
    let _ =
        handler.with_wrap_lines(false).with_context_lines(0).render_report(&mut text, &**report);
    text
}
