//! `tollhouse stdio`, for clients that only start commands.

use serde_json::json;

use super::client::MODERN;
use super::lines::Program;
use super::{Era, Mock, each, hold, holding, text};
use crate::harness::Gate;

#[tokio::test]
async fn a_legacy_client_is_served_over_stdio_across_a_restart() {
    let mock = Mock::new(Era::Legacy).await;
    let mut gate = holding(&mock).await;
    let mut client = Program::start(&mut gate.command(&["stdio", "bank", "--agent", "desktop"]));
    let info = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": info});
    assert_eq!(
        client.request("initialize", hello).await["result"]["protocolVersion"],
        "2025-06-18"
    );
    client.tell("\r\n{\"jsonrpc\":\"2.0\",\"method\":\"notifications/initialized\"}\r").await;
    client
        .tell(r#"{"jsonrpc":"2.0","id":9,"method":"tools/call","params":{"name":"a","name":"b"}}"#)
        .await;
    let refused = client.hear().await;
    assert_eq!((&refused["id"], &refused["error"]["code"]), (&json!(9), &json!(-32600)));

    let pay = json!({"name": "pay", "arguments": {"amount": 10}});
    let id = hold(&client.request("tools/call", pay.clone()).await);
    gate.stop().await;
    let down = client.request("tools/call", pay.clone()).await;
    assert!(down["error"]["message"].as_str().unwrap().contains("gateway"), "{down}");
    gate.start_again().await;
    gate.approve(&id).await;
    assert_eq!(text(&client.request("tools/call", pay).await), r#"pay {"amount":10}"#);
    client.finish().await;
    assert_eq!((mock.calls().len(), mock.state.lock().sessions.len()), (1, 0));
    assert_eq!(gate.records("decision").await[0]["agent"], "desktop");
}

#[tokio::test]
async fn a_modern_client_needs_only_an_address_and_a_token() {
    let mock = Mock::new(Era::Modern).await;
    mock.state.lock().tools[0]["inputSchema"]["properties"]["note"] =
        json!({"type": "string", "x-mcp-header": "Note"});
    let gate = holding(&mock).await;
    let elsewhere = Gate::new();
    let bridge = || elsewhere.command(&["stdio", "bank", "--url", &gate.url("/")]);
    assert!(crate::harness::run(&mut bridge()).await.failed().contains("TOLLHOUSE_TOKEN"));
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    let mut stranger = Program::start(bridge().env("TOLLHOUSE_TOKEN", "x"));
    assert!(
        stranger.request("tools/list", json!({"_meta": meta})).await.to_string().contains("401")
    );

    let mut client =
        Program::start(bridge().env("TOLLHOUSE_TOKEN", gate.token("coder", "a").await));
    let listed = client.request("tools/list", json!({"_meta": meta})).await;
    assert_eq!(each(&listed["result"]["tools"], "name")[0], "read");
    let call = json!({"name": "read", "arguments": {"note": "é"}, "_meta": meta});
    assert_eq!(text(&client.request("tools/call", call).await), r#"read {"note":"é"}"#);
    client.finish().await;
}
