//! A run's connection to its gateway, which it starts if none runs.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use miette::{IntoDiagnostic, Report, Result, bail};
use tokio::process::{Child, Command};

use crate::app::Config;
use crate::identity::{Builtin, Grant};
use crate::sandbox::attach::Attachment;

const STARTUP_POLL: Duration = Duration::from_millis(20);
const RECONNECT_DELAY: Duration = Duration::from_millis(200);

pub struct GatewayConnection<'a> {
    config: &'a Config,
    attachment: Attachment,
    /// A gateway that this run started. It stops by itself once the last run has left it.
    started: Option<Child>,
}

impl<'a> GatewayConnection<'a> {
    pub async fn open(config: &'a Config) -> Result<Self> {
        let log = config.state().join("serve.log");
        // Runs that begin together queue on this lock, so that the first starts the gateway for all.
        let lock = File::create(config.state().join("serve.lock")).into_diagnostic()?;
        lock.lock().into_diagnostic()?;
        if let Ok(attachment) = Attachment::connect(&config.sandbox()) {
            return Ok(Self { config, attachment, started: None });
        }
        let output = File::create(&log).into_diagnostic()?;
        let mut serve = Command::new(std::env::current_exe().into_diagnostic()?);
        serve
            .arg("--config")
            .arg(config.file.path())
            .args(["serve", "--for-runs"])
            .process_group(0);
        serve.stdin(Stdio::null()).stdout(output.try_clone().into_diagnostic()?).stderr(output);
        let mut started = serve.spawn().into_diagnostic()?;
        loop {
            let exited = started.try_wait().into_diagnostic()?.is_some();
            let printed = std::fs::read_to_string(&log).into_diagnostic()?;
            if exited {
                bail!("no gateway is running, and one could not be started:\n{printed}");
            }
            if printed.contains(crate::cli::serve::READY) {
                let attachment = Attachment::connect(&config.sandbox()).into_diagnostic()?;
                eprintln!(
                    "tollhouse: started a gateway for this run, logging to {}",
                    log.display()
                );
                printed
                    .lines()
                    .filter(|line| line.contains("://"))
                    .for_each(|line| eprintln!("{line}"));
                return Ok(Self { config, attachment, started: Some(started) });
            }
            tokio::time::sleep(STARTUP_POLL).await;
        }
    }

    /// Keeps the listener served, across restarts of the gateway. Meanwhile connections wait.
    pub async fn keep_attached(
        &mut self,
        listener: &OwnedFd,
        issuer: &Builtin,
        grant: &Grant,
    ) -> Report {
        loop {
            let token = match issuer.issue(grant) {
                Ok(token) => token,
                Err(error) => return error,
            };
            if self.attachment.send_listener(listener.as_fd(), &token).await.is_ok() {
                self.attachment.disconnected().await;
            }
            eprint!("tollhouse: the gateway has stopped; calls wait until it is back\r\n");
            let reconnect = || async { Attachment::connect(&self.config.sandbox()) };
            let forever = ConstantBuilder::new().with_delay(RECONNECT_DELAY).without_max_times();
            // A gateway that is stopping may still accept, and then hang up at once.
            tokio::time::sleep(RECONNECT_DELAY).await;
            match reconnect.retry(forever).await {
                Ok(attachment) => self.attachment = attachment,
                Err(error) => return Report::from_err(error),
            }
        }
    }

    /// Gives a gateway of this run's own a moment to seal its log and free its ports.
    pub async fn close(self) {
        drop(self.attachment);
        if let Some(mut started) = self.started {
            let _ = tokio::time::timeout(Duration::from_secs(3), started.wait()).await;
        }
    }
}
