//! The log that a command writes its own records to.

use miette::Result;

use crate::app::Config;
use crate::audit::Log;
use crate::keys::State;

/// Runs `work` with a log of its own, which is sealed however it ends.
pub async fn with_log<T>(
    config: &Config,
    state: &State,
    work: impl AsyncFnOnce(&Log) -> Result<T>,
) -> Result<T> {
    let log = Log::open(state, &config.audit, &config.limits);
    let done = work(&log).await;
    let sealed = log.seal().await;
    let done = done?;
    sealed?;
    Ok(done)
}
