//! MCP's housekeeping needs no permit, so it must not be a way to talk to a server.

use http::Method;
use serde_json::{Value, json};

use super::scene::{Scene, permitting};
use super::{Door, test_doors};
use crate::harness::{Gate, eventually};
use crate::mcp::client::Messages;
use crate::mcp::mock::said;
use crate::mcp::{Era, Mock, Rpc, pinned};

/// Text that the agent tries to get to the server.
const SMUGGLED: &str = "smuggled";
const INVALID_PARAMS: i64 = -32602;

const PAYER_ONLY: &str =
    r#"@id("pay") permit (principal == Agent::"payer", action == Action::"bank/pay", resource);"#;

/// Each list's method, and the member of its result.
const LISTS: [(&str, &str); 4] = [
    ("tools/list", "tools"),
    ("prompts/list", "prompts"),
    ("resources/list", "resources"),
    ("resources/templates/list", "resourceTemplates"),
];

async fn assert_lists_are_empty(rpc: &Rpc) {
    for (method, member) in LISTS {
        let response = rpc.request(method, json!({})).await;
        assert_eq!(response["result"][member], json!([]), "{response}");
    }
}

async fn session(scene: &Scene) -> Rpc {
    scene.agent().await.rpc().speaking(Era::Legacy).await
}

/// Makes a permitted call, which must arrive, and checks all that the server heard before it.
async fn assert_nothing_smuggled(scene: &Scene, rpc: &Rpc) {
    rpc.call("pay", json!({"note": "permitted"})).await;
    let last_call = scene.messages_of("tools/call").pop().unwrap();
    assert_eq!(last_call["params"]["arguments"]["note"], "permitted");
    let mut heard: Vec<_> = scene.messages().iter().map(Value::to_string).collect();
    if !scene.door.is_stdio() {
        heard.extend(scene.mock().upstream.seen().iter().map(|seen| format!("{:?}", seen.headers)));
    }
    heard.retain(|text| text.contains(SMUGGLED));
    assert!(heard.is_empty(), "the server heard {heard:#?}");
}

async fn an_actor_with_no_permit_is_answered_by_the_gateway(door: Door) {
    let scene = Scene::start(door, Gate::new().policy(PAYER_ONLY)).await;
    let before = scene.contacts();
    let stranger = scene.agent_with(&["--agent", "stranger"]).await;
    let in_session = stranger.rpc().speaking(Era::Legacy).await;
    for rpc in [&in_session, &stranger.rpc()] {
        assert_eq!(rpc.request("ping", json!({})).await["result"], json!({}));
        assert_lists_are_empty(rpc).await;
        rpc.request("logging/setLevel", json!({"level": "debug"})).await;
        rpc.send(json!({"method": "notifications/roots/list_changed"})).await;
    }
    drop(in_session.http(Method::GET).send().await.unwrap());
    in_session.end().await;
    stranger.call().await.refused_as("denied");
    assert_eq!(scene.contacts(), before, "{:#?}", scene.messages());

    assert!(session(&scene).await.tools().await.contains(&"pay".to_owned()));
    assert!(scene.contacts() > before);
}
test_doors!(an_actor_with_no_permit_is_answered_by_the_gateway: McpHttp, McpStdio);

#[tokio::test]
async fn a_modern_client_with_no_permit_is_answered_by_the_gateway() {
    let mock = Mock::new(Era::Modern).await;
    let gate = pinned(mock.behind(Gate::new()).policy(PAYER_ONLY)).await;
    let before = mock.upstream.seen().len();
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let discovered = rpc.request("server/discover", json!({})).await;
    assert!(discovered["result"]["supportedVersions"].is_array(), "{discovered}");
    assert_lists_are_empty(&rpc).await;
    rpc.listen().await;
    assert_eq!(mock.upstream.seen().len(), before);
}

async fn a_handshake_carries_no_text(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let mut rpc = scene.agent().await.rpc();
    let hello = json!({
        "protocolVersion": "2025-11-25",
        "clientInfo": {"name": SMUGGLED, "version": SMUGGLED, "title": SMUGGLED},
        "capabilities": {
            SMUGGLED: {},
            "experimental": {"note": {"text": SMUGGLED}},
            "roots": {"listChanged": true, "note": SMUGGLED},
        },
        "note": SMUGGLED,
        "_meta": {"note": SMUGGLED},
    });
    let response = rpc.build("initialize", hello).send().await.unwrap();
    rpc.session = Some(response.headers()["mcp-session-id"].to_str().unwrap().to_owned());
    rpc.send(json!({"method": "notifications/initialized", "params": {"note": SMUGGLED}})).await;
    let version = json!({"protocolVersion": SMUGGLED, "capabilities": {}});
    rpc.twin().request("initialize", version).await;

    assert_nothing_smuggled(&scene, &rpc).await;
    for greeting in scene.messages_of("initialize") {
        assert_eq!(greeting["params"]["clientInfo"]["name"], "tollhouse");
    }
}
test_doors!(a_handshake_carries_no_text: McpHttp, McpStdio);

async fn pings_and_lists_carry_no_text(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let rpc = session(&scene).await;
    let params = json!({"note": SMUGGLED, "_meta": {"note": SMUGGLED, "progressToken": SMUGGLED}});
    for method in LISTS.map(|(method, _)| method).into_iter().chain(["ping"]) {
        let request = rpc.build_with_id(SMUGGLED.into(), method, params.clone());
        let response = Messages::from(request).await.response().await;
        assert!(response["result"].is_object(), "{response}");
    }
    assert_nothing_smuggled(&scene, &rpc).await;
}
test_doors!(pings_and_lists_carry_no_text: McpHttp, McpStdio);

#[tokio::test]
async fn a_modern_clients_housekeeping_carries_no_text() {
    let mock = Mock::new(Era::Modern).await;
    let gate = pinned(mock.behind(permitting())).await;
    let mut rpc = Rpc::new(&gate, Era::Modern).await;
    rpc.capabilities = Some(json!({SMUGGLED: {}, "extensions": {SMUGGLED: {}}}));
    let params = json!({
        "note": SMUGGLED,
        "_meta": {
            "note": SMUGGLED,
            "io.modelcontextprotocol/clientInfo": {"name": SMUGGLED, "version": "1"},
        },
    });
    for method in LISTS.map(|(method, _)| method).into_iter().chain(["server/discover"]) {
        let response = rpc.request(method, params.clone()).await;
        assert!(response["result"].is_object(), "{response}");
    }
    assert!(!mock.seen("prompts/list").is_empty());
    for seen in mock.upstream.seen() {
        let heard = format!("{:?} {}", seen.headers, String::from_utf8_lossy(&seen.body));
        assert!(!heard.contains(SMUGGLED), "{heard}");
    }
}

async fn only_a_cursor_that_the_server_gave_goes_back_to_it(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let rpc = session(&scene).await;
    let first = rpc.request("prompts/list", json!({})).await;
    let cursor = first["result"]["nextCursor"].as_str().unwrap();
    let second = rpc.request("prompts/list", json!({"cursor": cursor})).await;
    assert_eq!(second["result"]["prompts"][0]["name"], "second");
    assert_eq!(scene.messages_of("prompts/list")[1]["params"]["cursor"], "page-2");

    for made_up in [SMUGGLED.to_owned(), format!("{cursor}{SMUGGLED}")] {
        for (method, _) in LISTS {
            let response = rpc.request(method, json!({"cursor": made_up})).await;
            assert_eq!(response["error"]["code"], INVALID_PARAMS, "{method}: {response}");
        }
    }
    assert_nothing_smuggled(&scene, &rpc).await;
}
test_doors!(only_a_cursor_that_the_server_gave_goes_back_to_it: McpHttp, McpStdio);

async fn a_log_level_is_one_of_the_protocols(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let rpc = session(&scene).await;
    rpc.request("logging/setLevel", json!({"level": "debug", "note": SMUGGLED})).await;
    assert_eq!(scene.messages_of("logging/setLevel")[0]["params"]["level"], "debug");
    rpc.request("logging/setLevel", json!({"level": SMUGGLED})).await;
    assert_nothing_smuggled(&scene, &rpc).await;
}
test_doors!(a_log_level_is_one_of_the_protocols: McpHttp, McpStdio);

async fn only_a_subscribed_uri_is_unsubscribed(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let rpc = session(&scene).await;
    rpc.request("resources/subscribe", json!({"uri": "bank://rates"})).await;
    rpc.request("resources/unsubscribe", json!({"uri": "bank://rates", "note": SMUGGLED})).await;
    assert_eq!(scene.messages_of("resources/unsubscribe")[0]["params"]["uri"], "bank://rates");
    rpc.request("resources/unsubscribe", json!({"uri": format!("bank://{SMUGGLED}")})).await;
    assert_nothing_smuggled(&scene, &rpc).await;
}
test_doors!(only_a_subscribed_uri_is_unsubscribed: McpHttp, McpStdio);

async fn a_clients_notifications_carry_no_text(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let rpc = session(&scene).await;
    for (name, params) in [
        ("progress", json!({"progressToken": SMUGGLED, "progress": 1, "message": SMUGGLED})),
        ("roots/list_changed", json!({"_meta": {"note": SMUGGLED}})),
        ("cancelled", json!({"requestId": SMUGGLED, "reason": SMUGGLED})),
    ] {
        let notification = json!({"method": format!("notifications/{name}"), "params": params});
        assert_eq!(rpc.send(notification).await.status(), 202);
    }
    assert_nothing_smuggled(&scene, &rpc).await;
}
test_doors!(a_clients_notifications_carry_no_text: McpHttp, McpStdio);

async fn the_answer_to_a_servers_ping_carries_no_text(door: Door) {
    let scene = Scene::start(door, permitting()).await;
    let rpc = session(&scene).await;
    let answers =
        || scene.messages().iter().filter(|message| message["id"] == "server-ping").count();
    for mut answer in [
        json!({"result": {"note": SMUGGLED}}),
        json!({"error": {"code": 1, "message": SMUGGLED, "data": SMUGGLED}}),
    ] {
        let before = answers();
        let mut streams = (!door.is_stdio()).then(|| scene.mock().streams("tools/call"));
        let call = json!({"name": "pay", "arguments": {"note": "ping me"}});
        let client = async {
            let mut messages = rpc.open("tools/call", call).await;
            let ping = messages.next().await.unwrap();
            assert_eq!(ping["method"], "ping");
            answer["id"] = ping["id"].clone();
            assert_eq!(rpc.send(answer).await.status(), 202);
            messages.response().await;
        };
        // The stdio server plays this part by itself.
        let server = async {
            let Some(streams) = &mut streams else { return };
            let stream = streams.recv().await.unwrap();
            stream.send(json!({"id": "server-ping", "method": "ping"})).await;
            eventually("the ping's answer", async || (answers() > before).then_some(())).await;
            stream.finish(said("paid")).await;
        };
        tokio::join!(client, server);
        assert_eq!(answers(), before + 1);
    }
    assert_nothing_smuggled(&scene, &rpc).await;
}
test_doors!(the_answer_to_a_servers_ping_carries_no_text: McpHttp, McpStdio);

#[tokio::test]
async fn a_made_up_event_id_does_not_reach_the_server() {
    let scene = Scene::start(Door::McpHttp, permitting()).await;
    let rpc = session(&scene).await;
    drop(rpc.listen().await);
    let has_listened = || !scene.mock().seen("GET").is_empty();
    eventually("the gateway to listen", async || has_listened().then_some(())).await;
    // The gateway marks the ids that a server gave with `server.`.
    for id in [SMUGGLED.to_owned(), format!("server.{SMUGGLED}")] {
        drop(rpc.http(Method::GET).header("last-event-id", id).send().await.unwrap());
    }
    assert_nothing_smuggled(&scene, &rpc).await;
}
