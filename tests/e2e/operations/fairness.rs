//! What one actor holds or spends is counted against that actor alone.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{peak_memory, routing_to};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, tools};
use crate::mcp::{pinned, stdio_server};

const MIB: usize = 1 << 20;

/// Sends a request that promises `missing` more bytes than it has, and reads nothing.
async fn post(gate: &Gate, token: &str, path: &str, body: &[u8], missing: usize) -> TcpStream {
    let mut connection = TcpStream::connect(gate.agents()).await.unwrap();
    let head = format!(
        "POST {path} HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer {token}\r\n\
         accept: application/json, text/event-stream\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len() + missing
    );
    // It may be refused part way.
    let _ = connection.write_all(&[head.as_bytes(), body].concat()).await;
    connection
}

async fn status(mut connection: TcpStream) -> String {
    let mut line = [0; 12];
    connection.read_exact(&mut line).await.unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

#[tokio::test]
async fn stalled_uploads_leave_room_for_others_and_a_freeze_ends_them() {
    let bank = Upstream::plain("bank.test").await;
    let setup = Gate::new()
        .policy(PERMIT_ALL)
        .upstream(&bank)
        .config("route.bank.url = 'http://bank.test'");
    let gate = setup.config("limits = { body = '2 MiB', buffered = '32 MiB' }").start().await;
    let (body, mut stalled) = (vec![b' '; MIB], Vec::new());
    for (agent, actor) in [("one", "hog-1"), ("two", "hog-2")] {
        let token = gate.token(agent, actor).await;
        for _ in 0..20 {
            stalled.push(post(&gate, &token, "/route/bank/stalled", &body, 1).await);
        }
    }
    for (agent, actor) in [("one", "sibling"), ("three", "stranger")] {
        let token = gate.token(agent, actor).await;
        assert_eq!(status(post(&gate, &token, "/route/bank/work", &body, 0).await).await, "200");
    }
    gate.cli(&["freeze", "hog-1"]).await.ok();
    let endings = join_all(stalled.drain(..20).map(status)).await;
    assert!(endings.contains(&"403".into()) && endings.iter().all(|it| it == "403" || it == "429"));
    assert!(bank.seen().iter().all(|seen| seen.target == "/work"));
}

#[tokio::test]
async fn calls_that_spend_together_stop_exactly_at_their_budgets() {
    let bank = Upstream::plain("bank.test").await;
    let budgets = r#"@id("each") @budget("30") @window("1h") @per("actor") forbid (principal, action, resource);
        @id("together") @budget("50") @window("1h") forbid (principal, action, resource);"#;
    let gate = routing_to(&bank).policy(budgets).start().await;
    let replica = gate.replica().start().await;
    let tokens = [gate.token("coder", "first").await, gate.token("coder", "second").await];
    let agents = tokens.map(|token| gate.direct(&token));
    let call = async |n: usize| {
        let url = [&gate, &replica][n / 2 % 2].url(&format!("/route/bank/{}", n % 2));
        // Large ones are decided before they join a group.
        agents[n % 2]
            .get(url)
            .body(" ".repeat(n / 4 % 2 * 5000))
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    };
    let statuses = join_all((0..200).map(call)).await;
    assert_eq!(
        [200, 403].map(|it| statuses.iter().filter(|status| **status == it).count()),
        [50, 150]
    );
    let seen = bank.seen();
    let by_first = seen.iter().filter(|seen| seen.target == "/0").count();
    assert!(seen.len() == 50 && (20..=30).contains(&by_first), "{by_first} of {}", seen.len());
    gate.outcomes(50).await;
    gate.cli(&["replay", "--all"]).await.ok();
}

async fn with_flooding_server() -> (Gate, String) {
    let script = tools::source("tests/e2e/operations/scripts/flooding_server.py");
    let server = stdio_server("server", &["/usr/bin/python3".into(), script.display().to_string()]);
    let gate = pinned(Gate::new().policy(PERMIT_ALL).config(&server)).await;
    let token = gate.token("coder", "coder-1").await;
    (gate, token)
}

fn tool_call(arguments: &str) -> Vec<u8> {
    let call =
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"do","arguments":"#;
    [call, arguments, "}}"].concat().into()
}

#[tokio::test]
async fn a_server_waits_for_a_client_that_does_not_read() {
    let (gate, token) = with_flooding_server().await;
    let _unread = post(&gate, &token, "/mcp/server", &tool_call(r#"{"mode":"flood"}"#), 0).await;
    let sent = || std::fs::read_to_string(gate.path("sent")).ok()?.parse::<usize>().ok();
    let stuck_at = eventually("the server to be stuck", async || {
        let before = sent()?;
        tokio::time::sleep(Duration::from_secs(3)).await;
        (sent()? == before).then_some(before)
    });
    assert!(stuck_at.await < 10);
}

#[tokio::test]
async fn calls_whose_callers_have_left_do_not_pile_up_for_a_server_that_does_not_read() {
    let (gate, token) = with_flooding_server().await;
    let _first = post(&gate, &token, "/mcp/server", &tool_call(r#"{"mode":"deaf"}"#), 0).await;
    eventually("the server", async || gate.path("deaf").exists().then_some(())).await;
    let large = tool_call(&json!({ "pad": "abc ".repeat(MIB) }).to_string());
    let calls = async || gate.cli(&["audit", "show", "--no-content", "--json"]).await.json();
    for count in 2..8 {
        let _caller = post(&gate, &token, "/mcp/server", &large, 0).await;
        eventually("its decision", async || {
            (calls().await.iter().filter(|it| it["action"] == "server/do").count() == count)
                .then_some(())
        })
        .await;
    }
    let endings = eventually("their outcomes", async || {
        let mut all = calls().await;
        all.retain(|it| it["kind"] == "outcome" && it["ending"] != "completed");
        (all.len() == 6).then_some(all)
    });
    // One is in the pipe, and one in the queue.
    assert!(endings.await.iter().filter(|it| it["ending"] == "unknown").count() <= 2);
}

#[tokio::test]
async fn a_tools_arguments_take_a_small_multiple_of_their_size() {
    let nested = format!("{}{},", "[".repeat(55), "]".repeat(55));
    for element in [r#"{"a":0},"#, &nested] {
        let (gate, token) = with_flooding_server().await;
        let before = peak_memory(&gate);
        let call = tool_call(&format!(r#"{{"v":[{}0]}}"#, element.repeat(8 * MIB / element.len())));
        assert_eq!(status(post(&gate, &token, "/mcp/server", &call, 0).await).await, "200");
        assert!(peak_memory(&gate) - before <= 12 * 8, "{}", peak_memory(&gate) - before);
    }
}
