//! stdio servers are supervised: one for each actor, kept few, and never left behind.

use serde_json::{Value, json};

use super::client::Messages;
use super::{Era, Rpc, assert_reason, ending, pinned, script, stdio_server, text};
use crate::harness::{Gate, PERMIT_ALL, Setup, eventually, tools};

/// The rude server as `bank`, under a shell that also starts a grandchild.
fn rude() -> Setup {
    let python = tools::installed("base").join("conda/bin/python3");
    let server = format!("'{}' '{}'", python.display(), script("stdio_server.py").display());
    let shell = format!("sleep 600 & echo $! >>started; echo $$ >>started; {server}; exit");
    Gate::new().policy(PERMIT_ALL).config(&stdio_server("bank", &["sh".into(), "-c".into(), shell]))
}

fn started(setup: &Setup) -> Vec<String> {
    std::fs::read_to_string(setup.path("started")).unwrap().lines().map(Into::into).collect()
}

/// Those still running, and those that the gateway has left as zombies. An orphan is init's to reap.
fn remaining(setup: &Setup, gateway: i32) -> Vec<String> {
    let remains = |pid: &String| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        let mut fields = stat.rsplit(')').next().unwrap().split_whitespace();
        fields
            .next()
            .is_some_and(|state| state != "Z" || fields.next() == Some(&gateway.to_string()))
    };
    started(setup).into_iter().filter(remains).collect()
}

async fn all_gone(setup: &Setup, gateway: i32) {
    eventually("every process to end", async || remaining(setup, gateway).is_empty().then_some(()))
        .await;
}

async fn pid(rpc: &Rpc) -> String {
    text(&rpc.call("pid", json!({})).await).to_owned()
}

#[tokio::test]
async fn a_noisy_server_runs_once_for_each_actor_in_a_clean_environment() {
    let env = "mcp.bank.env = { API_TOKEN = '${UPSTREAM_TOKEN}', MODE = 'read-only' }";
    let setup =
        rude().config(env).env("UPSTREAM_TOKEN", "hunter2-hunter2").env("GATEWAYS_OWN", "x");
    let gate = pinned(setup).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    assert_eq!(pid(&rpc).await, pid(&Rpc::new(&gate, Era::Modern).await).await);
    assert_ne!(pid(&rpc).await, pid(&Rpc::bare(&gate, "bank", "coder-2").await).await);
    let env: Value = serde_json::from_str(text(&rpc.call("env", json!({})).await)).unwrap();
    assert_eq!(env["MODE"], "read-only");
    assert!(env["API_TOKEN"].is_string() && !env.to_string().contains("hunter2"), "{env}");
    assert!(env.get("GATEWAYS_OWN").or(env.get("UPSTREAM_TOKEN")).is_none(), "{env}");
    assert_eq!(rpc.call("garble", json!({})).await["error"]["code"], -32603);
    let printed = async || gate.cli(&["audit", "show", "--kind", "admin", "--full"]).await.ok();
    let logged = eventually("its noise", async || {
        Some(printed().await).filter(|log| log.contains("token "))
    })
    .await;
    assert!(
        logged.contains("Welcome!") && !logged.contains("hunter2") && logged.len() < 40_000,
        "{logged}"
    );
    assert!(!gate.stderr().contains("Welcome!"), "{}", gate.stderr());
    for actor in ["coder-1", "coder-2"] {
        gate.cli(&["audit", "erase", "--actor", actor, "--yes"]).await.ok();
    }
    assert!(!printed().await.contains("Welcome!"));
}

#[tokio::test]
async fn sessions_that_share_a_process_get_their_own_replies_and_progress() {
    let gate = pinned(rude()).await;
    let first = Rpc::new(&gate, Era::Legacy).await;
    let second = first.twin().speaking(Era::Legacy).await;
    let call = async |rpc: &Rpc, note: &str| {
        let params =
            json!({"name": "pair", "arguments": {"note": note}, "_meta": {"progressToken": 1}});
        let mut messages = Messages::from(rpc.build_with_id(json!(1), "tools/call", params)).await;
        let progress = messages.next().await.unwrap();
        assert_eq!(progress["params"], json!({"progressToken": 1, "progress": 1, "message": note}));
        assert_eq!(text(&messages.next().await.unwrap()), note);
    };
    tokio::join!(call(&first, "first"), call(&second, "second"));
}

#[tokio::test]
async fn a_crashed_server_is_restarted_with_backoff() {
    let gate = pinned(rude()).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let before = pid(&rpc).await;
    assert_reason(
        &rpc.call("crash", json!({})).await,
        "upstream_failed",
        "exited before it answered",
    );
    assert_eq!(ending(&gate, "bank/crash").await, "unknown");
    assert_ne!(pid(&rpc).await, before);

    gate.write("broken", "");
    eventually("a pause between restarts", async || {
        rpc.call("crash", json!({})).await.to_string().contains("times in a row").then_some(())
    })
    .await;
    std::fs::remove_file(gate.path("broken")).unwrap();
    eventually("it to recover", async || {
        (rpc.call("pid", json!({})).await["result"]["isError"] != true).then_some(())
    })
    .await;
}

#[tokio::test]
async fn processes_are_capped_and_a_denied_call_starts_none() {
    let forbid = r#"@id("no-env") forbid (principal, action == Action::"bank/env", resource);"#;
    let gate = pinned(rude().policy(forbid).config("limits.processes = 1")).await;
    let (second, before) = (Rpc::bare(&gate, "bank", "coder-2").await, started(&gate));
    super::refusal(&second.call("env", json!({})).await, "denied");
    assert_eq!(started(&gate), before);
    let first = Rpc::new(&gate, Era::Legacy).await;
    assert_reason(&second.call("pid", json!({})).await, "throttled", "limits.processes");
    first.end().await;
    eventually("a free place", async || {
        (second.call("pid", json!({})).await["result"]["isError"] != true).then_some(())
    })
    .await;
}

#[tokio::test]
async fn nothing_is_left_behind_by_delete_or_shutdown() {
    let mut gate = pinned(rude().file("stubborn", "")).await;
    let gateway = gate.pid().as_raw_nonzero().get();
    all_gone(&gate, gateway).await;
    let mut sessions = Vec::new();
    for actor in 0..5 {
        let rpc = Rpc::bare(&gate, "bank", &format!("coder-{actor}")).await;
        for _ in 0..10 {
            sessions.push(rpc.twin().speaking(Era::Legacy).await);
        }
    }
    assert_eq!(remaining(&gate, gateway).len(), 5 * 3);
    for session in &sessions {
        session.end().await;
    }
    all_gone(&gate, gateway).await;

    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let _listening = rpc.listen().await;
    assert_eq!(remaining(&gate, gateway).len(), 3);
    gate.stop().await;
    all_gone(&gate, gateway).await;
}

#[tokio::test]
async fn an_idle_server_is_stopped_and_its_session_goes_on() {
    let gate = pinned(rude().config("limits.idle_process = '2s'")).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let before = pid(&rpc).await;
    all_gone(&gate, gate.pid().as_raw_nonzero().get()).await;
    assert_ne!(pid(&rpc).await, before);
}

#[tokio::test]
async fn a_mistaken_section_is_shown_with_a_remedy() {
    let mistakes = [
        ("", "needs either `url` or `command`"),
        ("url = 'http://a.test'\ncommand = ['x']", "needs either `url` or `command`"),
        ("url = 'ftp://a.test'", "must start with http"),
        ("url = 'http://a.test'\nenv.A = 'b'", "[[credential]]"),
        ("url = 'http://a.test'\nheaders.Authorization = 'Bearer x'", "[[credential]]"),
        ("command = []\nsandbox = false", "is empty"),
        ("command = ['x']\nsandbox = false\nenv.A = '${UNSET_VARIABLE}'", "UNSET_VARIABLE"),
    ];
    for (section, remedy) in mistakes {
        let said = Gate::new().config(&format!("[mcp.bank]\n{section}")).refused().await;
        assert!(said.contains(remedy) && said.contains("tollhouse.toml:"), "{said}");
    }
}

#[tokio::test]
async fn a_modern_server_is_discovered_and_subscribed_to_over_stdio() {
    let set = tools::installed("mcp-conformance");
    let run = format!("import sys; sys.path.append({:?}); import fixture; fixture.mcp.run()", set);
    let command = [set.join("venv/bin/python").display().to_string(), "-c".into(), run];
    let setup = Gate::new().policy(PERMIT_ALL).config("limits.connect = '90s'");
    let gate = pinned(setup.config(&stdio_server("bank", &command))).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let discovered = rpc.request("server/discover", json!({})).await;
    assert!(discovered["result"]["supportedVersions"].is_array(), "{discovered}");
    let mut stream = rpc.listen().await;
    text(&rpc.call("test_trigger_tool_change", json!({})).await);
    let changed = stream.next().await.unwrap();
    assert_eq!(changed["method"], "notifications/tools/list_changed");
    assert_eq!(changed["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"], 2);
    text(&rpc.twin().speaking(Era::Legacy).await.call("test_simple_text", json!({})).await);
}
