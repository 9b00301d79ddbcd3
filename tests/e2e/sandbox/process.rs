//! A sandboxed command behaves as it would outside: streams, signals, terminal and exit code.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::inside;
use crate::harness::{Gate, PATIENCE, PERMIT_ALL, Ran, Upstream, run, tools};

/// A run whose script has printed `ready`.
pub(super) struct Run {
    pub child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Run {
    async fn start(gate: &Gate, script: &str) -> Self {
        Self::of(gate.command(&["run", "--agent", "coder", "--", "sh", "-c", script])).await
    }

    pub async fn of(mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let mut run = Self { child, input, output: BufReader::new(output).lines() };
        assert_eq!(run.line().await.unwrap(), "ready");
        run
    }

    pub async fn send(&mut self, line: &str) {
        self.input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub async fn end(self) -> Ran {
        drop(self.input);
        let mut output = self.output;
        let mut ran = Ran::from(self.child.wait_with_output().await.unwrap());
        while let Some(line) = output.next_line().await.unwrap() {
            ran.stdout += &(line + "\n");
        }
        ran
    }

    pub async fn line(&mut self) -> Option<String> {
        tokio::time::timeout(PATIENCE, self.output.next_line()).await.unwrap().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), signal)
            .unwrap();
    }
}

#[tokio::test]
async fn exit_codes_and_signals_pass_through() {
    let gate = Gate::new().start().await;
    assert_eq!(inside(&gate, "exit 7").await.code, Some(7));
    assert_eq!(inside(&gate, "kill -TERM $$").await.code, Some(143));
    let missing = gate.cli(&["run", "--agent", "coder", "--", "no-such-program"]).await;
    assert!(missing.code == Some(127) && missing.stderr.contains("no-such-program"), "{missing:?}");

    let script =
        "trap 'echo interrupted' INT; trap 'exit 9' TERM; echo ready; while :; do sleep 0.1; done";
    let mut run = Run::start(&gate, script).await;
    run.signal(Signal::INT);
    assert_eq!(run.line().await.unwrap(), "interrupted");
    run.signal(Signal::TERM);
    assert_eq!(run.child.wait().await.unwrap().code(), Some(9));
}

#[tokio::test]
async fn nothing_outlives_a_killed_run() {
    let gate = Gate::new().start().await;
    let mut run = Run::start(&gate, "setsid sleep 600 & echo ready; sleep 600").await;
    run.signal(Signal::KILL);
    assert_eq!(run.line().await, None, "the pipe closes only when every process has gone");
}

#[tokio::test]
async fn a_run_is_the_same_actor_after_the_gateway_restarts() {
    let api = Upstream::tls("api.test").await;
    let mut gate = Gate::new().policy(PERMIT_ALL).upstream(&api).start().await;
    let script = "echo ready; while read -r path; do curl -sS https://api.test$path; echo; done";
    let mut run = Run::start(&gate, script).await;
    run.send("/before").await;
    assert_eq!(run.line().await.unwrap(), "ok GET /before");
    gate.kill();
    run.send("/after").await;
    gate.start_again().await;
    assert_eq!(run.line().await.unwrap(), "ok GET /after");
    let calls = gate.records("decision").await;
    assert_eq!(calls[0]["actor"], calls[1]["actor"]);
}

#[tokio::test]
async fn replacing_a_hidden_file_ends_the_run() {
    let gate = Gate::new().start().await;
    let run = Run::start(&gate, "echo ready; sleep 600").await;
    gate.write("upstreams.pem", crate::harness::authority_pem());
    let said = run.end().await.failed();
    assert!(said.contains("upstreams.pem was replaced"), "{said}");
}

#[tokio::test]
async fn the_sandbox_has_a_working_terminal_of_its_own() {
    let gate = Gate::new().start().await;
    let mut python = tools::clean("/usr/bin/python3");
    python.arg(tools::source("tests/e2e/sandbox/terminal.py")).arg(env!("CARGO_BIN_EXE_tollhouse"));
    python.env("XDG_STATE_HOME", gate.user_state());
    assert_eq!(run(python.current_dir(gate.folder())).await.ok(), "passed\n");
}

#[tokio::test]
async fn a_run_carries_on_when_the_root_secret_is_replaced() {
    let api = Upstream::tls("api.test").await;
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&api).start().await;
    let script =
        "echo ready; read -r path; curl -sSf --retry 20 --retry-all-errors https://api.test$path";
    let mut run = Run::start(&gate, script).await;
    gate.cli(&["keys", "rotate"]).await.ok();
    run.send("/after").await;
    assert_eq!(run.end().await.ok(), "ok GET /after\n");
    assert_eq!(gate.records("run_end").await.len(), 1);
}

#[tokio::test]
async fn a_run_waits_for_a_gateway_that_has_its_port_and_is_not_ready() {
    let gate = Gate::new().with_database().await;
    let port = std::net::TcpListener::bind(gate.agents()).unwrap();
    let mut command = super::command_in(&gate, ".", "echo ran");
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lock = gate.path(".tollhouse/serve.lock");
    crate::harness::eventually("the run to look", async || lock.exists().then_some(())).await;
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    drop(port);
    assert_eq!(Ran::from(child.wait_with_output().await.unwrap()).ok(), "ran\n");
}
