//! Sends prepared requests, checks every reply, and prints what it measured as JSON.

use std::borrow::Cow;
use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rand::seq::IndexedRandom;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::TlsConnector;

use crate::Result;
use crate::wire::Wire;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    port: u16,
    /// Whole requests, sent in turn.
    requests: Vec<String>,
    /// How many bytes near each request's end are new each time, as a conversation's last turn is.
    #[serde(default)]
    fresh: usize,
    /// CONNECT requests, one of which opens each connection, and the root to trust inside.
    tunnels: Option<(Vec<String>, PathBuf)>,
    /// What each reply's body holds, and the least that its length may be.
    expect: (String, u64),
    connections: usize,
    mode: Mode,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    /// With a `rate`, a call's time counts from when it was due, however late it is sent.
    Calls { seconds: f64, rate: Option<f64>, reconnect: bool },
    /// One request on each connection, which then stays open until the input ends.
    Stay { answered: bool },
}

pub async fn run(plan: Plan) -> Result<()> {
    let tls = plan.tunnels.as_ref().map(|(_, root)| trusting(root)).transpose()?;
    let client = Client { plan: &plan, tls, sent: Cell::new(0), opened: Cell::new(0) };
    match plan.mode {
        Mode::Calls { seconds, rate, reconnect } => {
            let start = Instant::now();
            let end = start + Duration::from_secs_f64(seconds);
            let calls = (0..plan.connections).map(|_| client.calls(start..end, rate, reconnect));
            let mut micros = try_join_all(calls).await?.concat();
            micros.sort_unstable();
            let at = |percent: usize| micros.get(micros.len() * percent / 100).copied();
            let (calls, seconds) = (micros.len(), start.elapsed().as_secs_f64());
            println!(
                "{}",
                serde_json::json!({ "calls": calls, "seconds": seconds, "p50": at(50), "p99": at(99) })
            );
        }
        Mode::Stay { answered } => {
            let open = stream::iter(0..plan.connections).map(async |_| {
                let mut wire = client.connect().await?;
                client.send(&mut wire).await?;
                if answered {
                    client.check(&mut wire).await?;
                } else {
                    // Nothing else paces these, and too many at once would be turned away.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                Result::Ok(wire)
            });
            let open: Vec<Wire> = open.buffer_unordered(32).try_collect().await?;
            println!("{}", serde_json::json!({ "calls": open.len() }));
            std::io::stdin().lines().next();
        }
    }
    Ok(())
}

fn trusting(root: &PathBuf) -> Result<TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(root)?)?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?;
    let mut config = config.with_root_certificates(roots).with_no_client_auth();
    // A new tunnel usually comes from a new process.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config).into())
}

struct Client<'a> {
    plan: &'a Plan,
    tls: Option<TlsConnector>,
    sent: Cell<usize>,
    opened: Cell<usize>,
}

fn next<'a>(of: &'a [String], count: &Cell<usize>) -> &'a [u8] {
    of.get(count.replace(count.get() + 1) % of.len()).map_or(b"", String::as_bytes)
}

fn refreshed(request: &[u8], fresh: usize) -> Cow<'_, [u8]> {
    let mut request = Cow::from(request);
    if fresh > 0 {
        // The last few close the JSON.
        let text = request.to_mut().iter_mut().rev().skip(16).take(fresh);
        text.for_each(|byte| *byte = *b"etaoin shrdlu".choose(&mut rand::rng()).unwrap_or(&b' '));
    }
    request
}

impl Client<'_> {
    async fn calls(
        &self,
        period: std::ops::Range<Instant>,
        rate: Option<f64>,
        reconnect: bool,
    ) -> Result<Vec<u128>> {
        let (mut micros, mut kept) = (Vec::new(), None);
        loop {
            let request = next(&self.plan.requests, &self.sent);
            let due = rate
                .map(|rate| period.start + Duration::from_secs_f64(self.sent.get() as f64 / rate));
            let began = match due.filter(|due| *due > Instant::now()) {
                // The timer's own coarseness is not the proxy's doing.
                Some(due) => {
                    tokio::time::sleep_until(due).await;
                    Instant::now()
                }
                None => due.unwrap_or_else(Instant::now),
            };
            if Instant::now() > period.end {
                return Ok(micros);
            }
            let mut wire = match kept.take() {
                Some(wire) => wire,
                None => self.connect().await?,
            };
            wire.send(&refreshed(request, self.plan.fresh)).await?;
            let closes = self.check(&mut wire).await?;
            micros.push(began.elapsed().as_micros());
            kept = (!closes && !reconnect).then_some(wire);
        }
    }

    async fn connect(&self) -> Result<Wire> {
        let stream = TcpStream::connect(("127.0.0.1", self.plan.port)).await?;
        stream.set_nodelay(true)?;
        let mut wire = Wire::new(stream);
        let (Some((tunnels, _)), Some(tls)) = (&self.plan.tunnels, &self.tls) else {
            return Ok(wire);
        };
        wire.send(next(tunnels, &self.opened)).await?;
        let reply = wire.receive().await?;
        if !reply.line.starts_with(b"HTTP/1.1 200") {
            return Err(format!("no tunnel: {}", String::from_utf8_lossy(&reply.body)).into());
        }
        Ok(Wire::new(tls.connect("localhost".try_into()?, wire.stream).await?))
    }

    async fn send(&self, wire: &mut Wire) -> Result<()> {
        wire.send(next(&self.plan.requests, &self.sent)).await
    }

    /// Returns whether the connection is about to close.
    async fn check(&self, wire: &mut Wire) -> Result<bool> {
        let (reply, (text, length)) = (wire.receive().await?, &self.plan.expect);
        let holds_text = memchr::memmem::find(&reply.body, text.as_bytes()).is_some();
        if reply.line.starts_with(b"HTTP/1.1 200") && holds_text && reply.length >= *length {
            return Ok(reply.closes);
        }
        Err(format!("wrong reply: {:?} {}", reply.line, String::from_utf8_lossy(&reply.body))
            .into())
    }
}
