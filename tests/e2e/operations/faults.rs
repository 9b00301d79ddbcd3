//! Mixed load under faults, judged by what the upstream counted.
//!
//! Each run prints its seed, and `TOLLHOUSE_FAULT_SEED` repeats that order of faults.
//! `TOLLHOUSE_FAULT_SECONDS` makes a run longer.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::postgres::{Postgres, Wire};
use super::routing_to;
use crate::harness::{Gate, PATIENCE, Setup, Upstream, client, eventually, tools};

const SETTINGS: &str = "limits = { holds_per_actor = 1000000, holds_per_agent = 1000000 }";
/// So short that a fault outlasts it, and that a busy machine can miss it too.
const DURING_FAULTS: &str = "limits.commit = '1s'";
/// For the commands that judge the run.
const AFTER_FAULTS: &str = "limits.commit = '30s'";

/// A start can miss the short limit too.
async fn kill_and_start(gate: &mut Gate) {
    gate.kill();
    for _ in 0..2 {
        if gate.try_to_start().await {
            return;
        }
    }
    gate.start_again().await;
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Whether a refusal tells the agent, in any way, that its call never left.
fn says_not_sent(status: http::StatusCode, refusal: &Value) -> bool {
    matches!(status.as_u16(), 428 | 429 | 503)
        || refusal["delivery"] == "not_sent"
        || refusal["detail"].as_str().is_some_and(|detail| detail.contains("Nothing was sent"))
}

struct Load {
    urls: Vec<String>,
    token: String,
    /// Votes by a way to the store that fails along with the gateways'.
    terminal: Setup,
    until: Instant,
    votes: Mutex<Vec<String>>,
    unavailable: Mutex<usize>,
    /// For each path, how many of its attempts were not answered "not sent".
    maybe_sent: Mutex<HashMap<String, usize>>,
}

impl Load {
    async fn new(gates: &mut [Gate]) -> Self {
        let token = gates[0].token_with(&["--agent", "worker", "--ttl", "24h"]).await;
        for gate in &mut *gates {
            gate.configure(DURING_FAULTS);
            kill_and_start(gate).await;
        }
        Self {
            urls: gates.iter().map(|gate| gate.url("/route/bank")).collect(),
            token,
            terminal: gates[0].replica(),
            until: Instant::now() + Duration::from_secs(setting("TOLLHOUSE_FAULT_SECONDS", 15)),
            votes: Mutex::default(),
            unavailable: Mutex::default(),
            maybe_sent: Mutex::default(),
        }
    }

    /// On a busy machine it takes longer until a payment was approved and a fault was felt.
    fn goes_on(&self) -> bool {
        let has_exercised = !self.votes.lock().is_empty() && *self.unavailable.lock() > 0;
        Instant::now() < self.until + if has_exercised { Duration::ZERO } else { PATIENCE }
    }

    async fn run(&self) {
        let client = client(&[]).timeout(Duration::from_secs(20)).build().unwrap();
        let send = async |method: http::Method, replica: usize, path: &str| {
            let url = format!("{}{path}", self.urls[replica % self.urls.len()]);
            *self.maybe_sent.lock().entry(path.to_owned()).or_default() += 1;
            let response =
                client.request(method, url).bearer_auth(&self.token).send().await.ok()?;
            let status = response.status();
            *self.unavailable.lock() += usize::from(status == 503);
            let refusal = response.json::<Value>().await.ok()?;
            if says_not_sent(status, &refusal) {
                *self.maybe_sent.lock().get_mut(path).unwrap() -= 1;
            }
            Some(refusal)
        };
        let read = async |worker: usize| {
            for n in (0..).take_while(|_| self.goes_on()) {
                send(http::Method::GET, n, &format!("/read/{worker}/{n}")).await;
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
        };
        let pay = async |worker: usize| {
            for n in (0..).take_while(|_| self.goes_on()) {
                let path = format!("/pay/{worker}/{n}");
                let pending = send(http::Method::POST, n, &path).await.unwrap_or_default();
                tokio::time::sleep(Duration::from_millis(100)).await;
                let Some(hold) = pending["hold"].as_str() else { continue };
                // Each payment is approved at most once, so it may run at most once.
                if self.terminal.cli(&["approvals", "approve", hold]).await.code == Some(0) {
                    self.votes.lock().push(hold.to_owned());
                }
                for _ in 0..2 {
                    join_all((0..3).map(|replica| send(http::Method::POST, replica, &path))).await;
                }
            }
        };
        tokio::join!(join_all((0..4).map(read)), join_all((0..2).map(pay)));
    }

    async fn judge(&self, gates: &mut [Gate], bank: &Upstream) {
        for gate in &*gates {
            let agent = client(&[]).build().unwrap();
            let call = async || {
                agent.get(gate.url("/route/bank/last")).bearer_auth(&self.token).send().await.ok()
            };
            eventually("recovery", async || call().await.filter(|reply| reply.status() == 200))
                .await;
        }
        gates.iter_mut().for_each(|gate| gate.configure(AFTER_FAULTS));
        let records = gates[0].cli(&["audit", "show", "--json"]).await.json();
        let path = regex::Regex::new(r#""path":"([^"]*)""#).unwrap();
        let mut permitted = HashMap::<String, usize>::new();
        for record in records.iter().filter(|record| record["disposition"] == "forwarded") {
            *permitted.entry(path.captures(&record.to_string()).unwrap()[1].into()).or_default() +=
                1;
        }
        let mut arrived = HashMap::<String, usize>::new();
        for seen in bank.seen() {
            *arrived.entry(seen.target).or_default() += 1;
        }
        for (target, count) in &arrived {
            assert!(permitted.get(target) >= Some(count), "{target} arrived without a record");
            assert!(*count == 1 || target == "/last", "{target} ran {count} times");
            let all_not_sent = self.maybe_sent.lock().get(target) == Some(&0);
            assert!(
                !all_not_sent,
                "{target} arrived, though the agent was told that it was not sent"
            );
        }
        let votes = records.iter().filter(|record| record["kind"] == "vote");
        let recorded: HashSet<_> = votes.map(|vote| vote["hold"].as_str().unwrap()).collect();
        for hold in self.votes.lock().iter() {
            assert!(recorded.contains(hold.as_str()), "the vote on {hold} was lost");
        }
        let reopened = gates[0].pending().await;
        assert!(reopened.iter().all(|hold| !recorded.contains(hold["id"].as_str().unwrap())));
        let paid = arrived.keys().filter(|target| target.starts_with("/pay")).count();
        let (votes, unavailable) = (self.votes.lock().len(), *self.unavailable.lock());
        println!(
            "{} requests, {paid} payments, {votes} votes, {unavailable} answered 503",
            arrived.len()
        );
        assert!(paid > 0 && unavailable > 0, "the run exercised too little");
    }
}

/// Goes through all of `count` faults again and again, in a seeded order, with calm between.
async fn misfortunes(load: &Load, count: u64, mut strike: impl AsyncFnMut(u64, Duration)) {
    let seed = setting("TOLLHOUSE_FAULT_SEED", RandomState::new().hash_one("seed"));
    println!("TOLLHOUSE_FAULT_SEED={seed}");
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    eventually("a first payment", async || load.votes.lock().first().cloned()).await;
    let mut fault = random.next_u64();
    while load.goes_on() {
        tokio::time::sleep(Duration::from_millis(300 + random.next_u64() % 700)).await;
        strike(fault % count, Duration::from_millis(300 + random.next_u64() % 1500)).await;
        fault = fault.wrapping_add(1);
    }
}

async fn replicas_on_postgres() {
    let (bank, mut postgres) = (Upstream::plain("bank.test").await, Postgres::start("").await);
    let first = routing_to(&bank).config(SETTINGS).on_database(&postgres.wired_url);
    let mut gates = join_all([first.replica(), first.replica(), first].map(Setup::start)).await;
    let load = Load::new(&mut gates).await;
    let mut victim = 0;
    let strike = async |fault, lasting| {
        match fault {
            0 | 3 => {
                victim = (victim + 1) % gates.len();
                kill_and_start(&mut gates[victim]).await;
            }
            1 => postgres.restart().await,
            _ => {
                let wire = [Wire::Stalled, Wire::Cut, Wire::CutAtCommit]
                    [usize::from(fault == 4) + 2 * usize::from(fault == 5)];
                postgres.wire.send_replace(wire);
                tokio::time::sleep(lasting).await;
                postgres.wire.send_replace(Wire::Sound);
            }
        };
    };
    tokio::join!(load.run(), misfortunes(&load, 6, strike));
    load.judge(&mut gates, &bank).await;
    // Their last checks block this thread, which also carries the wire.
    for gate in &mut gates {
        gate.stop().await;
        gate.configure(&format!("database = '{}'", postgres.url));
    }
}

async fn one_gateway_on_a_full_disk() {
    // A small disk, in a mount namespace that the gateway and its commands join.
    let bank = Upstream::plain("bank.test").await;
    let setup = routing_to(&bank).config(SETTINGS).config("limits.free_disk = '1 B'");
    let disk = setup.path(".tollhouse");
    let mount = r#"mkdir "$0" && mount -t tmpfs -o size=256m disk "$0" && echo && read -r _"#;
    let mut holder = tools::clean("unshare");
    holder
        .args(["-Urm", "sh", "-c", mount])
        .arg(&disk)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    holder.stdout.as_mut().unwrap().read_u8().await.expect("cannot make a disk");
    let pid = holder.id().unwrap().to_string();
    let join = [
        "nsenter",
        "-U",
        "-m",
        "--preserve-credentials",
        "-t",
        &pid,
        env!("CARGO_BIN_EXE_tollhouse"),
    ];
    let mut gates = [setup.launched_by(&join).start().await];
    let filler = format!("/proc/{pid}/root{}/filler", disk.display());

    let load = Load::new(&mut gates).await;
    let strike = async |fault, lasting| {
        if fault == 0 {
            return kill_and_start(&mut gates[0]).await;
        }
        let file = std::fs::File::create(&filler).unwrap();
        let free =
            || rustix::fs::fstatvfs(&file).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        while free() > 0 {
            let end = file.metadata().unwrap().len();
            let _ = rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), end, free());
        }
        // SQLite writes on until it has used the room in its files.
        let before = *load.unavailable.lock();
        let refused = || *load.unavailable.lock() > before || !load.goes_on();
        eventually("the disk to be missed", async || refused().then_some(())).await;
        tokio::time::sleep(lasting).await;
        std::fs::remove_file(&filler).unwrap();
    };
    tokio::join!(load.run(), misfortunes(&load, 2, strike));
    load.judge(&mut gates, &bank).await;
    drop(gates);
}

#[tokio::test]
async fn no_request_lacks_a_record_and_no_approval_runs_twice() {
    match std::env::var_os("TOLLHOUSE_TEST_POSTGRES") {
        Some(_) => replicas_on_postgres().await,
        None => one_gateway_on_a_full_disk().await,
    }
}

#[tokio::test]
async fn a_database_that_does_not_sync_is_refused() {
    let postgres = Postgres::start("-c fsync=off").await;
    let said = Gate::new().on_database(&postgres.url).refused().await;
    assert!(said.contains("fsync"), "{said}");
}

#[tokio::test]
async fn a_replica_that_has_lost_its_store_cuts_streams() {
    let postgres = Postgres::start("").await;
    let endless = async || {
        let first = futures::stream::iter([Ok::<_, std::io::Error>("data: 1\n\n")]);
        axum::body::Body::from_stream(futures::StreamExt::chain(first, futures::stream::pending()))
    };
    let bank = Upstream::serve("bank.test", None, axum::Router::new().fallback(endless)).await;
    let mut gate = routing_to(&bank)
        .config("limits.commit = '6s'")
        .on_database(&postgres.wired_url)
        .start()
        .await;
    let agent = gate.direct(&gate.token("reader", "reader-1").await);
    let mut stream = agent.get(gate.url("/route/bank/")).send().await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: 1\n\n");

    postgres.wire.send_replace(Wire::Cut);
    assert!(!stream.chunk().await.unwrap_err().is_timeout());
    assert_eq!(agent.get(gate.url("/route/bank/")).send().await.unwrap().status(), 503);
    assert_eq!(bank.seen().len(), 1);

    postgres.wire.send_replace(Wire::Sound);
    assert_eq!(gate.outcomes(1).await[0]["ending"], "aborted");
    gate.stop().await;
    gate.configure(&format!("database = '{}'", postgres.url));
}
