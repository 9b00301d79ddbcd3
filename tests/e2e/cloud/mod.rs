//! AWS, Kubernetes, short-lived tokens and plain TCP, with no key in the sandbox.

mod aws;
mod aws_requests;
mod aws_servers;
mod kubernetes;
mod tcp;
mod tokens;

use serde_json::Value;

use crate::harness::{Gate, Ran, Setup, run, tools};

/// With the starter and this pack, and an agent that can run the installed clients.
fn with_pack(name: &str) -> Setup {
    let files = tollhouse::policy::packs::starter_files(&[name.into()]).unwrap();
    files
        .into_iter()
        .fold(with_clients(), |setup, (path, text)| setup.file(&format!("policies/{path}"), text))
}

fn with_clients() -> Setup {
    let [cloud, cluster, base] = ["cloud", "cluster", "base"].map(tools::installed);
    let scripts = tools::source("tests/e2e/cloud/scripts");
    let path = format!(
        "{0}/venv/bin:{0}/conda/bin:{1}/conda/bin:/usr/bin:/bin",
        cloud.display(),
        cluster.display()
    );
    Gate::new().file("work/readme", "").config(&format!(
        "[agent.coder]\nread = [{cloud:?}, {cluster:?}, {base:?}, {scripts:?}]\nenv = {{ PATH = {path:?}, SCRIPTS = {scripts:?} }}"
    ))
}

/// A shell script under `tollhouse run`, always as the same actor.
async fn inside(gate: &Gate, script: &str) -> Ran {
    let mut command =
        gate.command(&["run", "--agent", "coder", "--actor", "run-1", "--", "sh", "-ec", script]);
    run(command.current_dir(gate.path("work"))).await
}

/// What a script that must fail prints.
async fn refused(gate: &Gate, script: &str) -> String {
    inside(gate, &format!("if ({script}) 2>&1; then exit 1; fi")).await.ok()
}

async fn only_hold(gate: &Gate) -> String {
    let pending = gate.pending().await;
    assert_eq!(pending.len(), 1, "{pending:?}");
    pending[0]["id"].as_str().unwrap().into()
}

/// Each decided call, oldest first.
async fn calls(gate: &Gate) -> Vec<Value> {
    let records =
        gate.cli(&["audit", "show", "--json", "--full", "--kind", "decision"]).await.json();
    records.into_iter().map(|record| record["content"]["call"].clone()).collect()
}

async fn whole_log(gate: &Gate) -> String {
    gate.cli(&["audit", "show", "--json", "--full"]).await.ok() + &gate.stderr()
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
