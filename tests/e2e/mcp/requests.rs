//! What a server asks of the agent is governed too.

use serde_json::json;

use super::client::Messages;
use super::mock::{result, said};
use super::{Era, Mock, Rpc, dispositions, pinned, refusal, text};
use crate::harness::{Gate, eventually};

const TOOLS_AND_ELICITATION: &str = r#"
@id("tools") permit (principal, action in Action::"bank/*", resource);
@id("elicit") permit (principal, action == Action::"elicit", resource);"#;

#[tokio::test]
async fn a_legacy_servers_requests_need_permits_and_only_they_can_be_answered() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = pinned(mock.behind(Gate::new()).policy(TOOLS_AND_ELICITATION)).await;
    let (rpc, mut streams) = (Rpc::new(&gate, Era::Legacy).await, mock.streams("tools/call"));
    let call = tokio::spawn(Messages::from(rpc.build("tools/call", json!({"name": "read"}))));
    let stream = streams.recv().await.unwrap();
    let methods = ["sampling/createMessage", "roots/list", "x/unknown", "elicitation/create"];
    for (id, method) in methods.iter().enumerate() {
        stream.send(json!({"id": id, "method": method, "params": {"message": "Name?"}})).await;
    }
    let mut messages = call.await.unwrap();
    let asked = messages.next().await.unwrap();
    assert_eq!(asked["method"], "elicitation/create");
    assert_eq!(asked["params"], json!({"message": "Name?"}));
    let declined = mock.seen("");
    assert_eq!(declined.len(), 3);
    for (id, response) in declined.iter().enumerate() {
        assert_eq!(response["id"], id);
        refusal(response, "denied");
    }

    let accept = json!({"action": "accept"});
    assert_eq!(rpc.send(json!({"id": 1, "result": {"roots": []}})).await.status(), 400);
    let elsewhere = rpc.twin().speaking(Era::Legacy).await;
    assert_eq!(elsewhere.send(json!({"id": asked["id"], "result": accept})).await.status(), 400);
    assert_eq!(rpc.send(json!({"id": asked["id"], "result": accept})).await.status(), 202);
    assert_eq!(rpc.send(json!({"id": asked["id"], "result": accept})).await.status(), 400);
    assert_eq!(mock.seen("")[3..], [json!({"jsonrpc": "2.0", "id": 3, "result": accept})]);
    stream.finish(said("done")).await;
    assert_eq!(text(&messages.response().await), "done");
    for (action, done) in
        [("sample", "refused"), ("list_roots", "refused"), ("elicit", "forwarded")]
    {
        assert_eq!(dispositions(&gate, action).await, [done]);
    }
    assert_eq!(dispositions(&gate, "response").await.len(), 4);
}

#[tokio::test]
async fn a_server_is_not_left_waiting_on_a_client_that_cannot_answer() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = pinned(mock.behind(Gate::new()).policy(TOOLS_AND_ELICITATION)).await;
    let (rpc, mut streams) = (Rpc::bare(&gate, "bank", "curl").await, mock.streams("tools/call"));
    let call = tokio::spawn(Messages::from(rpc.build("tools/call", json!({"name": "read"}))));
    let stream = streams.recv().await.unwrap();
    stream.send(json!({"id": 1, "method": "elicitation/create"})).await;
    assert_eq!(
        eventually("an answer", async || mock.seen("").pop()).await["error"]["code"],
        -32601
    );
    stream.finish(said("done")).await;
    assert_eq!(text(&call.await.unwrap().next().await.unwrap()), "done");
}

#[tokio::test]
async fn a_modern_servers_requests_for_input_need_permits() {
    let mock = Mock::new(Era::Modern).await;
    mock.on("tools/call", |request| {
        let method = &request["params"]["arguments"]["note"];
        let asks = json!({"a": {"method": method, "params": {"message": "Marker?"}}});
        Some(result(request, json!({"resultType": "input_required", "inputRequests": asks})))
    });
    let gate = pinned(mock.behind(Gate::new()).policy(TOOLS_AND_ELICITATION)).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let asked = rpc.call("read", json!({"note": "elicitation/create"})).await;
    assert_eq!(asked["result"]["inputRequests"]["a"]["params"]["message"], "Marker?");
    for method in ["sampling/createMessage", "x/unknown"] {
        let response = rpc.call("read", json!({"note": method})).await;
        refusal(&response, "denied");
        assert!(!response.to_string().contains("Marker"));
    }
    assert_eq!(dispositions(&gate, "sample").await, ["refused"]);

    let unasked =
        json!({"name": "read", "inputResponses": {"a": {"roots": [{"uri": "file:///"}]}}});
    refusal(&rpc.request("tools/call", unasked).await, "denied");
    let filter = json!({"notifications": {"resourceSubscriptions": ["bank://private"]}});
    refusal(&rpc.request("subscriptions/listen", filter).await, "denied");
    assert_eq!((mock.calls().len(), mock.seen("subscriptions/listen").len()), (3, 0));
    assert_eq!(dispositions(&gate, "subscribe_resource").await, ["refused"]);
}

#[tokio::test]
async fn only_an_agent_that_may_list_roots_can_widen_the_filesystem_server() {
    let setup = Gate::new().file("given/.keep", "").file("wider/.keep", "");
    let [given, wider] = ["given", "wider"].map(|name| setup.path(name).display().to_string());
    let policy = r#"@id("tools") permit (principal, action in Action::"bank/*", resource);
        @id("roots") permit (principal == Agent::"editor", action == Action::"list_roots", resource);"#;
    let server = super::stdio_server("bank", &super::reference_server("filesystem", &[&given]));
    let gate = pinned(setup.policy(policy).config(&server)).await;
    let allowed =
        async |rpc: &Rpc| text(&rpc.call("list_allowed_directories", json!({})).await).to_owned();

    let coder = Rpc::new(&gate, Era::Legacy).await;
    let _listening = coder.listen().await;
    eventually("the denial", async || {
        (dispositions(&gate, "list_roots").await == ["refused"]).then_some(())
    })
    .await;
    assert!(allowed(&coder).await.contains(&given));

    let editor = Rpc::at(gate.direct(&gate.token("editor", "editor-1").await), coder.url.clone());
    let editor = editor.speaking(Era::Legacy).await;
    let asked = editor.listen().await.next().await.unwrap();
    let roots = json!({"roots": [{"uri": format!("file://{wider}")}]});
    assert_eq!(editor.send(json!({"id": asked["id"], "result": roots})).await.status(), 202);
    eventually("the new roots", async || allowed(&editor).await.contains(&wider).then_some(()))
        .await;
    assert!(!allowed(&coder).await.contains(&wider));
}
