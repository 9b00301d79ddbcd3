//! A sandboxed command behaves as it would outside: streams, signals, terminal and exit code.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};

use super::inside;
use crate::harness::{Gate, PATIENCE, PERMIT_ALL, Upstream, run, tools};

struct Run {
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Run {
    async fn start(gate: &Gate, script: &str) -> Self {
        let mut command = gate.command(&["run", "--agent", "coder", "--", "sh", "-c", script]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let mut run = Self { child, input, output: BufReader::new(output).lines() };
        assert_eq!(run.line().await.unwrap(), "ready");
        run
    }

    async fn line(&mut self) -> Option<String> {
        tokio::time::timeout(PATIENCE, self.output.next_line()).await.unwrap().unwrap()
    }

    fn signal(&self, signal: Signal) {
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
    run.input.write_all(b"/before\n").await.unwrap();
    assert_eq!(run.line().await.unwrap(), "ok GET /before");
    gate.kill();
    run.input.write_all(b"/after\n").await.unwrap();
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
    let said = crate::harness::Ran::from(run.child.wait_with_output().await.unwrap()).failed();
    assert!(said.contains("upstreams.pem was replaced"), "{said}");
}

#[tokio::test]
async fn the_sandbox_has_a_working_terminal_of_its_own() {
    let gate = Gate::new().start().await;
    let mut python = tools::clean("/usr/bin/python3");
    python.arg(tools::source("tests/e2e/sandbox/terminal.py")).arg(env!("CARGO_BIN_EXE_tollhouse"));
    assert_eq!(run(python.current_dir(gate.folder())).await.ok(), "passed\n");
}
