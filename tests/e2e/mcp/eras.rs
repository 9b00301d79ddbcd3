//! Clients and servers of either era, sessions, cancellation and resumption.

use http::Method;
use serde_json::json;

use super::client::Messages;
use super::mock::said;
use super::{Era, Mock, Rpc, assert_reason, ending, holding, pinned, refusal, text};
use crate::harness::{Gate, PERMIT_ALL, eventually, run, tools};

#[tokio::test]
async fn every_client_works_with_every_server() {
    let (old, new) = (Mock::named("old", Era::Legacy).await, Mock::named("new", Era::Modern).await);
    let gate = pinned(new.behind(old.behind(Gate::new())).policy(PERMIT_ALL)).await;
    for server in ["old", "new"] {
        for era in [None, Some(Era::Legacy), Some(Era::Modern)] {
            let mut rpc = Rpc::bare(&gate, server, &format!("{era:?}")).await;
            if let Some(era) = era {
                rpc = rpc.speaking(era).await;
            }
            let response = rpc.call("read", json!({"amount": 1})).await;
            assert_eq!(text(&response), r#"read {"amount":1}"#);
            assert_eq!(rpc.tools().await, ["read", "write", "pay", "tollhouse_resume"]);
            match era {
                Some(Era::Modern) => assert_eq!(response["result"]["resultType"], "complete"),
                _ => assert_eq!(rpc.request("ping", json!({})).await["result"], json!({})),
            }
        }
    }
    let rpc = Rpc::bare(&gate, "old", "prober").await.speaking(Era::Modern).await;
    let probed = rpc.build("server/discover", json!({})).send().await.unwrap();
    assert_eq!(probed.status(), 400);
    assert_eq!(Messages::of(probed).await.response().await["error"]["code"], -32600);
}

#[tokio::test]
async fn curl_needs_no_handshake() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = holding(&mock).await;
    let token = gate.token("coder", "coder-1").await;
    let body =
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read","arguments":{}}}"#;
    let mut curl = tools::clean("curl");
    curl.args(["-sS", "--oauth2-bearer", &token, "--json", body, &gate.url("/mcp/bank")]);
    assert_eq!(text(&run(&mut curl).await.json()[0]), "read {}");
}

#[tokio::test]
async fn a_session_is_its_actors_alone_and_works_on_any_replica() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let mut thief = Rpc::bare(&gate, "bank", "coder-2").await;
    thief.session = rpc.session.clone();
    let before = mock.upstream.seen().len();
    for request in
        [thief.build("ping", json!({})), thief.http(Method::GET), thief.http(Method::DELETE)]
    {
        assert_eq!(request.send().await.unwrap().status(), 404);
    }
    assert_eq!((mock.upstream.seen().len(), gate.records("refused").await.len()), (before, 3));

    let replica = gate.replica().start().await;
    let mut moved = Rpc::at(rpc.http.clone(), replica.url("/mcp/bank"));
    moved.session = rpc.session.clone();
    text(&moved.call("read", json!({})).await);
    assert_eq!(mock.state.lock().sessions.len(), 1);
    rpc.end().await;
    assert!(mock.state.lock().sessions.is_empty());
    assert_eq!(rpc.build("ping", json!({})).send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn a_client_learns_that_the_server_lost_its_session_and_may_go_on() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    rpc.tools().await;
    mock.state.lock().sessions.clear();
    // On a slow machine a stream would begin, with status 200, before the loss is known.
    let no_stream = [(http::header::ACCEPT, "application/json".parse().unwrap())];
    let lost = rpc.build("tools/call", json!({"name": "write"}));
    let lost = lost.headers(no_stream.into_iter().collect()).send().await.unwrap();
    assert_eq!(lost.status(), 404);
    assert!(mock.calls().is_empty());
    text(&rpc.call("write", json!({})).await);
    mock.state.lock().sessions.clear();
    assert_eq!(rpc.http(Method::GET).send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn replies_reach_their_own_callers_when_ids_clash() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = holding(&mock).await;
    let (rpc, mut streams) = (Rpc::new(&gate, Era::Legacy).await, mock.streams("tools/call"));
    let calls = [1, 2].map(|amount| {
        let params = json!({"name": "read", "arguments": {"amount": amount}});
        let request = rpc.build_with_id(json!("same"), "tools/call", params);
        tokio::spawn(async { Messages::from(request).await.response().await })
    });
    let both = [streams.recv().await.unwrap(), streams.recv().await.unwrap()];
    assert_ne!(both[0].request["id"], both[1].request["id"]);
    both[0].send(json!({"id": both[1].request["id"], "result": said("another's")})).await;
    for stream in both {
        let amount = stream.request["params"]["arguments"]["amount"].to_string();
        stream.finish(said(&amount)).await;
    }
    for (call, amount) in calls.into_iter().zip(["1", "2"]) {
        let response = call.await.unwrap();
        assert_eq!((text(&response), &response["id"]), (amount, &json!("same")));
    }
}

#[tokio::test]
async fn each_era_cancels_in_its_own_way() {
    for era in [Era::Legacy, Era::Modern] {
        let mock = Mock::new(era).await;
        let gate = holding(&mock).await;
        let (rpc, mut streams) = (Rpc::new(&gate, era).await, mock.streams("tools/call"));
        let params = json!({"name": "read", "_meta": {"progressToken": "p"}});
        let call =
            tokio::spawn(Messages::from(rpc.build_with_id(json!("c"), "tools/call", params)));
        let stream = streams.recv().await.unwrap();
        let progress = json!({"progressToken": "p", "progress": 1});
        stream.send(json!({"method": "notifications/progress", "params": progress})).await;
        let mut messages = call.await.unwrap();
        assert_eq!(messages.next().await.unwrap()["params"], progress);
        if era == Era::Legacy {
            rpc.send(json!({"method": "notifications/cancelled", "params": {"requestId": "c"}}))
                .await;
            let told =
                eventually("the cancellation", async || mock.seen("notifications/cancelled").pop());
            assert_eq!(told.await["params"]["requestId"], stream.request["id"]);
        }
        drop(messages);
        stream.closed().await;
        assert_eq!(ending(&gate, "bank/read").await, "unknown");
    }
}

#[tokio::test]
async fn a_legacy_stream_is_resumed_on_both_sides() {
    let mock = Mock::new(Era::Legacy).await;
    let mut gate = holding(&mock).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let (mut posts, mut gets) = (mock.streams("tools/call"), mock.streams("GET"));
    let call = tokio::spawn(Messages::from(rpc.build_with_id(
        json!("r"),
        "tools/call",
        json!({"name": "read"}),
    )));
    let post = posts.recv().await.unwrap();
    let log =
        |n| json!({"method": "notifications/message", "params": {"level": "info", "data": n}});
    post.send(log(1)).await;
    let mut messages = call.await.unwrap();
    messages.next().await.unwrap();
    let resume =
        || rpc.http(Method::GET).header("last-event-id", messages.last_event.clone().unwrap());
    let (resumed, too_late) = (resume(), resume());
    drop(messages);

    post.write("id: 7\nretry: 10\ndata:\n\n".into()).await;
    let id = post.request["id"].clone();
    drop(post);
    let get = gets.recv().await.unwrap();
    assert_eq!(mock.upstream.seen().pop().unwrap().headers["last-event-id"], "7");
    get.send(log(2)).await;
    let mut messages = Messages::from(resumed).await;
    assert_eq!(messages.next().await.unwrap()["params"]["data"], 2);
    get.send(json!({"id": id, "result": said("late")})).await;
    let response = messages.response().await;
    assert_eq!((text(&response), &response["id"]), ("late", &json!("r")));

    gate.stop().await;
    gate.start_again().await;
    let response = Messages::from(too_late).await.response().await;
    assert_eq!(response["id"], "r");
    assert_reason(&response, "upstream_failed", "is lost");
    assert_eq!(mock.calls().len(), 1);
}

#[tokio::test]
async fn a_freeze_cuts_a_call_and_a_stream() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = holding(&mock).await;
    let (rpc, mut streams) = (Rpc::new(&gate, Era::Legacy).await, mock.streams("tools/call"));
    let mut listening = rpc.listen().await;
    let call = tokio::spawn(Messages::from(rpc.build("tools/call", json!({"name": "read"}))));
    let stream = streams.recv().await.unwrap();
    gate.cli(&["freeze", "coder-1"]).await.ok();
    refusal(&call.await.unwrap().response().await, "frozen");
    stream.closed().await;
    assert_eq!(listening.next().await, None);
}

#[tokio::test]
async fn a_session_that_a_released_gateway_opened_carries_on_for_its_actor_alone() {
    let mock = Mock::new(Era::Legacy).await;
    let setup = mock.behind(Gate::new()).policy(PERMIT_ALL);
    let gate = pinned(setup.file(".tollhouse/root.key", "11".repeat(32))).await;
    let id = include_str!("../../released/89fddcc/mcp-session-id.txt").trim();
    for (actor, status) in [("coder-2", 404), ("coder-1", 200)] {
        let mut rpc = Rpc::bare(&gate, "bank", actor).await;
        rpc.session = Some(id.into());
        assert!(mock.calls().is_empty());
        let answer = rpc.build("tools/call", json!({"name": "read"})).send().await.unwrap();
        assert_eq!(answer.status(), status);
        answer.text().await.unwrap();
    }
    assert_eq!(mock.calls().len(), 1);
}
