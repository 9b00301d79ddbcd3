//! What has two readings, or is not understood, goes nowhere. What is carried arrives unchanged.

use serde_json::{Value, json};

use super::client::Messages;
use super::mock::{result, said, typed};
use super::{Era, Mock, Rpc, assert_reason, dispositions, ending, holding, pinned, refusal, text};
use crate::harness::{Gate, PERMIT_ALL, client};

fn call(params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
}

async fn error(request: reqwest::RequestBuilder) -> (u16, i64) {
    let reply = request.send().await.unwrap();
    let status = reply.status().as_u16();
    let body: Value = reply.json().await.unwrap();
    (status, body["error"]["code"].as_i64().unwrap_or_else(|| panic!("{body}")))
}

#[tokio::test]
async fn ambiguous_and_unreadable_messages_are_refused_and_recorded() {
    let mock = Mock::new(Era::Modern).await;
    let gate = holding(&mock).await;
    let (rpc, before) = (Rpc::bare(&gate, "bank", "coder-1").await, mock.upstream.seen().len());
    let deep =
        format!(r#"{{"name":"read","arguments":{{"note":{}{}}}}}"#, "[".repeat(62), "]".repeat(62));
    let bodies = [
        (call(r#"{"name":"read","Name":"pay"}"#), -32600),
        (call(r#"{"name":"read","name":"pay"}"#), -32600),
        (call(r#"{"name":"read","arguments":{"amount":1,"Amount":1000}}"#), -32600),
        (call(r#"{"name":"read","arguments":{"amount":1,"amount":1000}}"#), -32600),
        (call(r#"{"name":"read","Arguments":{"amount":1000}}"#), -32600),
        (call(r#"{"name":"read"},"Method":"ping""#), -32600),
        (call(&deep), -32600),
        (format!("[{}]", call(r#"{"name":"pay"}"#)), -32600),
        (call(r#"{"name":["pay"]}"#), -32602),
        (call(r#"{"name":"read","arguments":"{}"}"#), -32602),
        (call(r#"{"name":"read"}"#).repeat(2), -32700),
        (r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"pay"}}"#.into(), -32601),
        (r#"{"jsonrpc":"2.0","id":null,"method":"tools/list"}"#.into(), -32600),
        (r#"{"jsonrpc":"2.0","id":7,"result":{"roots":[]}}"#.into(), -32600),
    ];
    for (body, code) in &bodies {
        assert_eq!(error(rpc.raw(body.clone())).await, (400, *code), "{body}");
    }
    let plain = rpc.http(http::Method::POST).header("content-type", "text/plain");
    assert_eq!(error(plain.body(call(r#"{"name":"pay"}"#))).await.0, 415);
    assert_eq!(mock.upstream.seen().len(), before);
    assert_eq!(gate.records("refused").await.len(), bodies.len() + 1);
}

#[tokio::test]
async fn with_no_permit_only_housekeeping_passes() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = pinned(mock.behind(Gate::new())).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    assert_eq!(rpc.request("ping", json!({})).await["result"], json!({}));
    assert!(rpc.tools().await.is_empty());
    let before = mock.upstream.seen().len();
    for method in ["tasks/list", "x/unknown", "sampling/createMessage"] {
        assert_eq!(rpc.request(method, json!({})).await["error"]["code"], -32601);
    }
    assert_eq!(rpc.request("tasks/get", json!({"taskId": "1"})).await["error"]["code"], -32602);
    let governed = [
        ("tools/call", json!({"name": "read"}), "bank/read"),
        (
            "completion/complete",
            json!({"ref": {"type": "ref/prompt", "name": "public"}}),
            "complete",
        ),
        ("prompts/get", json!({"name": "public"}), "get_prompt"),
        ("resources/read", json!({"uri": "bank://public"}), "read_resource"),
        ("resources/subscribe", json!({"uri": "bank://public"}), "subscribe_resource"),
    ];
    for (method, params, action) in governed {
        refusal(&rpc.request(method, params).await, "denied");
        assert_eq!(dispositions(&gate, action).await, ["refused"]);
    }
    assert_eq!(mock.upstream.seen().len(), before);
    assert_eq!(gate.records("refused").await.len(), 4);
}

#[tokio::test]
async fn calls_and_results_arrive_byte_for_byte() {
    const PARAMS: &str =
        r#"{"x-new":1.0,"arguments":{"note":[12345678901234567890123,"\u00e9"]},"name":"read"}"#;
    const RESULT: &str = r#"{"content":[],"structuredContent":{"z":1e2,"Z":0.10},"x-new":[]}"#;
    let mock = Mock::new(Era::Legacy).await;
    mock.state.lock().tools[0]["outputSchema"] = json!({"type": "object"});
    mock.state.lock().tools[0]["x-new"] = json!({"kept": true});
    mock.on("tools/call", |request| {
        let body = format!(r#"{{"jsonrpc":"2.0","id":{},"result":{RESULT},"x":1}}"#, request["id"]);
        Some(typed(200, "application/json", body))
    });
    let gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let listed = rpc.request("tools/list", json!({})).await;
    assert_eq!(listed["result"]["tools"][0], mock.state.lock().tools[0]);
    let sent = format!("\u{feff}{}\r\n", call(PARAMS).replace(r#""id":1"#, r#""id":"a-1""#));
    let reply = rpc.raw(sent).send().await.unwrap().text().await.unwrap();
    assert!(
        reply.contains(&format!(r#"{{"jsonrpc":"2.0","id":"a-1","result":{RESULT},"x":1}}"#)),
        "{reply}"
    );
    let seen = String::from_utf8(mock.upstream.seen().pop().unwrap().body).unwrap();
    assert!(seen.ends_with(&format!(r#""params":{PARAMS}}}"#)), "{seen}");
}

#[tokio::test]
async fn a_denial_is_a_result_with_the_same_id_and_the_rule() {
    let mock = Mock::new(Era::Modern).await;
    let forbid = r#"@id("no-pay") forbid (principal, action == Action::"bank/pay", resource);"#;
    let gate = pinned(mock.behind(Gate::new()).policy(PERMIT_ALL).policy(forbid)).await;
    let (rpc, before) = (Rpc::new(&gate, Era::Modern).await, mock.upstream.seen().len());
    let request = rpc.build_with_id(json!("a-1"), "tools/call", json!({"name": "pay"}));
    let response = Messages::from(request).await.response().await;
    assert_eq!(response["id"], "a-1");
    assert_eq!(response["result"]["resultType"], "complete");
    assert_eq!(refusal(&response, "denied")["rule"], "no-pay");
    assert_eq!(refusal(&response, "denied")["record"], gate.records("decision").await[0]["id"]);
    assert_eq!(mock.upstream.seen().len(), before);
}

#[tokio::test]
async fn an_error_inside_http_200_is_recorded_as_a_failure() {
    let mock = Mock::new(Era::Modern).await;
    mock.on("tools/call", |request| match request["params"]["name"].as_str()? {
        "read" => Some(result(request, json!({"content": [], "isError": true}))),
        "write" => {
            let error = json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": 5, "message": "x"}});
            Some(typed(200, "application/json", error.to_string()))
        }
        _ => None,
    });
    let gate = pinned(mock.behind(Gate::new()).policy(PERMIT_ALL)).await;
    let rpc = Rpc::bare(&gate, "bank", "coder-1").await;
    assert_eq!(
        rpc.call("read", json!({})).await["result"],
        json!({"content": [], "isError": true})
    );
    assert_eq!(rpc.call("write", json!({})).await["error"], json!({"code": 5, "message": "x"}));
    text(&rpc.call("pay", json!({})).await);
    for (action, ended) in
        [("bank/read", "failed"), ("bank/write", "failed"), ("bank/pay", "completed")]
    {
        assert_eq!(ending(&gate, action).await, ended);
    }
}

#[tokio::test]
async fn a_stream_that_dies_is_an_error_and_the_call_is_not_sent_again() {
    let mock = Mock::new(Era::Legacy).await;
    mock.on("tools/call", |_| Some(typed(200, "text/event-stream", ": hello\n\n")));
    let gate = holding(&mock).await;
    let response = Rpc::new(&gate, Era::Legacy).await.call("write", json!({})).await;
    assert_reason(&response, "upstream_failed", "no response");
    assert_eq!(ending(&gate, "bank/write").await, "unknown");
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn messages_over_the_limit_are_refused_both_ways() {
    let mock = Mock::new(Era::Modern).await;
    mock.on("tools/call", |request| {
        let big =
            json!({"jsonrpc": "2.0", "id": request["id"], "result": said(&"x".repeat(70_000))});
        Some(match request["params"]["name"] == "read" {
            true => typed(200, "application/json", big.to_string()),
            false => typed(200, "text/event-stream", format!("data: {big}\n\n")),
        })
    });
    let setup = mock.behind(Gate::new()).policy(PERMIT_ALL).config("limits.body = '64 KiB'");
    let gate = pinned(setup).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let params = json!({"name": "read", "arguments": {"note": "x".repeat(70_000)}});
    assert_eq!(error(rpc.build("tools/call", params)).await.0, 413);
    assert!(mock.calls().is_empty());
    for tool in ["read", "write"] {
        assert_reason(&rpc.call(tool, json!({})).await, "upstream_failed", "limits.body");
    }
}

#[tokio::test]
async fn modern_headers_must_agree_with_the_body() {
    let mock = Mock::new(Era::Modern).await;
    mock.state.lock().tools[0]["inputSchema"]["properties"]["note"] =
        json!({"type": "string", "x-mcp-header": "Note"});
    let gate = holding(&mock).await;
    let (rpc, before) = (Rpc::new(&gate, Era::Modern).await, mock.upstream.seen().len());
    let with = |name: &'static str, value: &str| {
        let params = json!({"name": "read", "arguments": {"note": "é"}});
        let request = rpc.build("tools/call", params).header("mcp-param-note", "=?base64?w6k=?=");
        request.headers([(name.parse().unwrap(), value.parse().unwrap())].into_iter().collect())
    };
    let lies = [
        ("mcp-method", "tools/list"),
        ("mcp-name", "write"),
        ("mcp-param-note", "e"),
        ("mcp-param-note", "=?base64?w6k?="),
        ("mcp-protocol-version", "2025-11-25"),
    ];
    for (name, value) in lies {
        assert_eq!(error(with(name, value)).await, (400, -32020), "{name}");
    }
    assert_eq!(mock.upstream.seen().len(), before);
    assert_eq!(gate.records("refused").await.len(), lies.len());
    text(&Messages::from(with("mcp-param-other", "unrecorded")).await.response().await);
    let headers = mock.upstream.seen().pop().unwrap().headers;
    assert_eq!(headers["mcp-param-note"], "=?base64?w6k=?=");
    assert_eq!(headers["mcp-name"], "read");
    assert!(!headers.contains_key("mcp-param-other"));
}

#[tokio::test]
async fn a_configured_header_goes_upstream_and_is_not_masked() {
    let mock = Mock::new(Era::Modern).await;
    let setup = mock.behind(Gate::new()).config("mcp.bank.headers = { X-Mode = 'read-only-mode' }");
    let gate = pinned(setup.policy(PERMIT_ALL)).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let response = rpc.call("read", json!({"note": "read-only-mode"})).await;
    assert!(text(&response).contains("read-only-mode"));
    assert!(mock.upstream.seen().iter().all(|seen| seen.headers["x-mode"] == "read-only-mode"));
}

#[tokio::test]
async fn a_foreign_origin_is_refused() {
    let mock = Mock::new(Era::Modern).await;
    let setup = mock.behind(Gate::new()).config("mcp.bank.origins = ['https://app.test']");
    let gate = pinned(setup).await;
    let (rpc, before) = (Rpc::new(&gate, Era::Modern).await, mock.upstream.seen().len());
    let from = |origin| rpc.build("tools/list", json!({})).header("origin", origin);
    for origin in ["https://evil.test", "null", "http://app.test", "http://localhost.evil.test"] {
        assert_eq!(error(from(origin)).await.0, 403, "{origin}");
    }
    assert_eq!(mock.upstream.seen().len(), before);
    assert_eq!(gate.records("refused").await.len(), 4);
    for origin in ["https://app.test", "http://localhost:6274"] {
        assert_eq!(from(origin).send().await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_stranger_is_pointed_to_the_metadata() {
    let mock = Mock::new(Era::Modern).await;
    let issuer = crate::harness::Upstream::tls("idp.test").await;
    let setup = mock.behind(Gate::new()).upstream(&issuer);
    let gate = setup.config("[[issuer]]\nurl = 'https://idp.test'").start().await;
    let stranger = Rpc::at(client(&[]).build().unwrap(), gate.url("/mcp/bank"));
    let reply = stranger.build("tools/list", json!({})).send().await.unwrap();
    let url = gate.url("/.well-known/oauth-protected-resource/mcp/bank");
    assert_eq!(reply.status(), 401);
    assert_eq!(reply.headers()["www-authenticate"], format!("Bearer resource_metadata=\"{url}\""));
    let metadata: Value = stranger.http.get(url).send().await.unwrap().json().await.unwrap();
    assert_eq!(metadata["resource"], stranger.url);
    assert_eq!(metadata["authorization_servers"], json!(["https://idp.test"]));
    mock.upstream.assert_untouched();
    assert_eq!(gate.records("refused").await[0]["code"], "unauthenticated");
}
