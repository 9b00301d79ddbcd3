//! The log: writing, proving, reading, replaying and erasing it.

mod exports;
mod keeping;
mod lists;
mod models;
mod proofs;
mod reading;
mod replaying;
mod replicas;
mod rollbacks;
mod rotation;
mod segments;
mod story;
mod tampering;
mod trying;
mod upgrades;
mod writer;

use serde_json::Value;
use tollhouse::app::Config;
use tollhouse::audit::Log;
use tollhouse::keys::State;
use tollhouse::model::{Content, Entry, Event, Subject};

use crate::harness::{Gate, PERMIT_ALL, Setup, Upstream};

/// A log in this process, on the test's store.
pub async fn open(setup: &Setup) -> (State, Log) {
    let config = Config::load(&setup.path("tollhouse.toml")).unwrap();
    let state = State::create(&config.store()).await.unwrap();
    let log = Log::open(&state, &config.audit, &config.limits);
    (state, log)
}

pub fn note(actor: &str, text: &str) -> Entry {
    let subject = Subject { actor: actor.into(), agent: "writer".into(), person: None };
    let event = Event::Drift { server: "s\0".into() };
    Entry::new(Some(subject), event).with(Content::Text(text.into()))
}

async fn index(log: &Log) {
    tollhouse::store::log::index_by_actor(&log.state().store, None).await.unwrap();
}

/// Text that hardly compresses.
fn noise(bytes: usize) -> String {
    (0..bytes / 1024).map(|_| tollhouse::base::random::random_id::<1024>()).collect()
}

fn permitting(api: &Upstream) -> Setup {
    Gate::new().policy(PERMIT_ALL).upstream(api)
}

/// Posts text, and gives the status once the whole reply has come.
async fn post(agent: &reqwest::Client, url: String, text: &str) -> u16 {
    let request = agent.post(url).header("content-type", "text/plain").body(text.to_owned());
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    response.bytes().await.unwrap();
    status
}

async fn show(setup: &Setup, filter: &[&str]) -> Vec<Value> {
    setup.cli(&[&["audit", "show", "--json"], filter].concat()).await.json()
}

fn id(record: &Value) -> &str {
    record["id"].as_str().unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, pieces: &[&str]) {
    for piece in pieces {
        assert!(text.contains(piece), "{piece:?} is not in:\n{text}");
    }
}
