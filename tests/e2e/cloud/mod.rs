//! AWS, Kubernetes, short-lived tokens and plain TCP, with no key in the sandbox.

mod aws;
mod aws_requests;
mod aws_servers;
mod kubernetes;
mod tcp;
mod tokens;

use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::harness::{Gate, PATIENCE, Setup, run, tools};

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

/// One `tollhouse run` that takes a script at a time, since a hold belongs to its actor.
struct Shell {
    folder: PathBuf,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    _run: Child,
}

impl Shell {
    fn start(gate: &Gate) -> Self {
        let steps = "while read -r _; do sh -e step >step.out 2>&1 </dev/null; echo $?; done";
        let (mut command, folder) = (
            gate.command(&["run", "--agent", "coder", "--", "sh", "-c", steps]),
            gate.path("work"),
        );
        let mut run = command
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (input, output) =
            (run.stdin.take().unwrap(), BufReader::new(run.stdout.take().unwrap()).lines());
        Self { folder, input, output, _run: run }
    }

    async fn step(&mut self, script: &str, succeeds: bool) -> String {
        std::fs::write(self.folder.join("step"), script).unwrap();
        self.input.write_all(b"\n").await.unwrap();
        let status = tokio::time::timeout(PATIENCE * 3, self.output.next_line()).await;
        let printed =
            String::from_utf8_lossy(&std::fs::read(self.folder.join("step.out")).unwrap())
                .into_owned();
        assert!(
            matches!(&status, Ok(Ok(Some(it))) if (it == "0") == succeeds),
            "{script}: {status:?}\n{printed}"
        );
        printed
    }

    /// All that a script prints, which must succeed.
    async fn ok(&mut self, script: &str) -> String {
        self.step(script, true).await
    }

    async fn failed(&mut self, script: &str) -> String {
        self.step(script, false).await
    }
}

async fn only_hold(gate: &Gate) -> String {
    let pending = gate.pending().await;
    assert_eq!(pending.len(), 1, "{pending:?}");
    pending[0]["id"].as_str().unwrap().into()
}

/// The records of the one actor that has made calls, with their content.
async fn bundle(gate: &Gate) -> String {
    let first = gate.records("decision").await.remove(0);
    gate.cli(&["audit", "export", "--actor", first["actor"].as_str().unwrap()]).await.ok()
}

/// Each decided call, oldest first.
async fn calls(gate: &Gate) -> Vec<Value> {
    let bundle = bundle(gate).await;
    let contents = bundle.lines().filter_map(|line| {
        serde_json::from_str::<Value>(
            serde_json::from_str::<Value>(line).unwrap()["content"].as_str()?,
        )
        .ok()
    });
    contents.map(|content| content["call"]["call"].clone()).filter(|call| !call.is_null()).collect()
}

async fn whole_log(gate: &Gate) -> String {
    gate.cli(&["audit", "show", "--full"]).await.ok() + &bundle(gate).await + &gate.stderr()
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
