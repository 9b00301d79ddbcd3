//! Policy through the real gateway, and the policy author's commands.

mod agreement;
mod allowing;
mod attacks;
mod authoring;
mod history;
mod importing;
mod learning;
mod proving;
mod requests;
mod rules;

use reqwest::RequestBuilder;
use serde_json::Value;

use crate::harness::{Gate, Upstream, problem};

/// A gateway with these rules, in front of the echoing server `api.test`.
async fn guarding(policy: &str) -> (Gate, Upstream) {
    let api = Upstream::tls("api.test").await;
    (Gate::new().policy(policy).upstream(&api).start().await, api)
}

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

async fn refusal(request: RequestBuilder, status: u16) -> Value {
    problem(request.send().await.unwrap(), status).await
}

/// The verdict of each decision on record, oldest first.
async fn verdicts(gate: &Gate) -> Vec<String> {
    let decisions = gate.records("decision").await;
    decisions.iter().map(|record| record["verdict"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
