//! Checkpoints kept outside the store, which alone show that the newest records were removed.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use miette::{IntoDiagnostic, Result, WrapErr, bail};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use url::Url;

use super::{Config, Reader};
use crate::keys::Mark;
use crate::model::{Checkpoint, RecordId, now};
use crate::store::log::LogRow;
use crate::{net, store};

const POST_TIMEOUT: Duration = Duration::from_secs(5);
/// About 200 checkpoints. A store that goes back in time loses the newest first.
const TAIL_BYTES: u64 = 64 << 10;

/// One line of an export.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exported {
    /// The log's id.
    id: String,
    time: Timestamp,
    checkpoint: String,
}

/// Each sink, with the latest checkpoint of each log that has yet to reach it.
pub struct CheckpointSinks(Vec<(CheckpointSink, Mutex<BTreeMap<String, Exported>>)>);

enum CheckpointSink {
    File(PathBuf),
    Url(reqwest::Client, Url),
}

impl From<&LogRow> for Exported {
    fn from(log: &LogRow) -> Self {
        Self { id: log.id.clone(), time: now(), checkpoint: log.checkpoint.clone() }
    }
}

impl CheckpointSinks {
    pub fn new(audit: &Config, network: &net::Settings) -> Result<Self> {
        let config = &network.file;
        let mut sinks = Vec::new();
        if let Some(file) = &audit.checkpoint_file {
            let path = config.resolve(file.get_ref());
            append(&path, b"").map_err(|error| {
                let message = format!("cannot write to {}: {error}", path.display());
                config.error(file.span(), message, "Make its folder, or name another file.")
            })?;
            sinks.push(CheckpointSink::File(path));
        }
        if let Some(template) = &audit.checkpoint_url {
            let url = Url::parse(config.expand(template)?.expose_secret()).ok();
            let url =
                url.filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| {
                    config.error(
                        template.span(),
                        "this is not an HTTP URL",
                        "Start it with https://.",
                    )
                })?;
            sinks.push(CheckpointSink::Url(network.own_client()?, url));
        }
        Ok(Self(sinks.into_iter().map(|sink| (sink, Mutex::default())).collect()))
    }

    /// The last commit of each log at the end of the checkpoint file, from this store's first line on.
    pub async fn last_commits(&self, reader: &mut Reader) -> store::Result<Vec<Mark>> {
        let keys = reader.public_keys().await?;
        let files = self.0.iter().filter_map(|(sink, _)| match sink {
            // A file that can only be added to shows nothing.
            CheckpointSink::File(path) => tail(path).ok(),
            CheckpointSink::Url(..) => None,
        });
        let logs =
            HashSet::<_>::from_iter(reader.source.logs().await?.into_iter().map(|log| log.id));
        let mut newest = BTreeMap::new();
        for text in files {
            // A key that was made after a backup is lost with it, so what follows counts unsigned.
            let mut is_ours = false;
            for line in text.lines().filter_map(|line| serde_json::from_str::<Exported>(line).ok())
            {
                is_ours = is_ours
                    || logs.contains(&line.id)
                    || Checkpoint::open(&line.checkpoint, &keys).is_some();
                newest.extend(is_ours.then(|| (line.id.clone(), line)));
            }
        }
        let mark = |line: Exported| {
            let Checkpoint { log, size, .. } = Checkpoint::unverified(&line.checkpoint)?;
            let record = RecordId { log, seq: size.checked_sub(1)? };
            Some(Mark { record, time: line.time.as_millisecond() })
        };
        Ok(newest.into_values().filter_map(mark).collect())
    }

    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    /// What cannot be sent now goes with the next lot.
    pub async fn send(&self, logs: &[LogRow]) {
        for (sink, unsent) in &self.0 {
            let mut unsent = unsent.lock().await;
            unsent.extend(logs.iter().map(|log| (log.id.clone(), log.into())));
            let lines = unsent.values().map(|line| format!("{}\n", serde_json::json!(line)));
            match sink.send(lines.collect()).await {
                Ok(()) => unsent.clear(),
                Err(error) => tracing::warn!("cannot export checkpoints: {error}"),
            }
        }
    }
}

impl CheckpointSink {
    async fn send(&self, lines: String) -> io::Result<()> {
        match self {
            _ if lines.is_empty() => Ok(()),
            Self::File(path) => {
                let path = path.clone();
                tokio::task::spawn_blocking(move || append(&path, lines.as_bytes())).await?
            }
            Self::Url(client, url) => {
                let post = client.post(url.clone()).header("content-type", "application/x-ndjson");
                let sent = post.body(lines).timeout(POST_TIMEOUT).send().await;
                // The URL may hold a secret.
                match sent.map_err(|error| io::Error::other(error.without_url()))?.status() {
                    status if status.is_success() => Ok(()),
                    status => Err(io::Error::other(format!("the URL answered {status}"))),
                }
            }
        }
    }
}

fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(bytes)?;
    file.sync_data()
}

/// Every log's latest checkpoint.
pub async fn current(reader: &mut Reader) -> store::Result<Vec<Exported>> {
    Ok(reader.source.logs().await?.iter().map(Exported::from).collect())
}

/// Reads an export, every line of which one of the store's keys must have signed.
///
/// A key that was made after a backup is lost in its restore, with all that it signed. So a line
/// that goes beyond the store is taken unsigned: it can only show records to be missing.
pub async fn read(path: &Path, reader: &mut Reader) -> Result<Vec<Checkpoint>> {
    let keys = &reader.public_keys().await?;
    let logs = reader.source.logs().await?;
    let sizes: BTreeMap<_, _> =
        logs.iter().map(|log| (&log.id, log.size.cast_unsigned())).collect();
    let is_lost = |at: &Checkpoint| sizes.get(&at.log).is_none_or(|size| *size < at.size);
    let open = |note: &str| {
        Checkpoint::open(note, keys).or_else(|| Checkpoint::unverified(note).filter(is_lost))
    };
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path).into_diagnostic().wrap_err_with(unreadable)?;
    let mut checkpoints = Vec::new();
    for (number, line) in (1..).zip(io::BufReader::new(file).lines()) {
        let line = line.into_diagnostic().wrap_err_with(unreadable)?;
        let line = line.trim_start_matches('\u{feff}').trim();
        let exported = serde_json::from_str::<Exported>(line).ok();
        match exported.and_then(|exported| open(&exported.checkpoint)) {
            Some(checkpoint) => checkpoints.push(checkpoint),
            None if line.is_empty() => {}
            None => bail!(
                help = "The line was changed, it is another store's, or a signing key was removed.",
                "line {number} of {} is not a checkpoint that this store signed",
                path.display()
            ),
        }
    }
    if checkpoints.is_empty() {
        bail!("{} holds no checkpoint", path.display());
    }
    Ok(checkpoints)
}
