//! Calls that differ in meaning get a hold each. Calls that differ only in spelling share one.

use http::Method;
use serde_json::Value;

use super::agent::Agent;
use super::scene::{Scene, holding};
use super::{Door, FORM, JSON, MULTIPART, multipart, test_doors};
use crate::egress::raw::Raw;
use crate::mcp::client::Messages;

const MEANINGFUL: [&str; 4] = ["stripe-account", "x-amz-target", "x-tenant", "x-never-heard-of"];
const ROUTINE: [&str; 5] =
    ["idempotency-key", "x-request-id", "x-stainless-retry-count", "user-agent", "traceparent"];

async fn hold_with_header(scene: &Scene, agent: &Agent<'_>, name: &str, value: &str) -> String {
    if scene.door != Door::WebSocket {
        return agent.send(agent.request(Method::POST, "/pay").header(name, value)).await.hold();
    }
    let upgrade = format!(
        "GET /pay HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\
         {name}: {value}\r\n\r\n"
    );
    let mut connection = Raw::inside(&scene.gate, "api.test", &agent.token, "http/1.1").await;
    let refusal: Value =
        serde_json::from_str(&connection.ask(&upgrade).await.is(428).body).unwrap();
    refusal["hold"].as_str().unwrap().to_owned()
}

async fn hold_with_body(agent: &Agent<'_>, kind: &str, body: &str) -> String {
    let request = agent.request(Method::POST, "/pay").header("content-type", kind);
    agent.send(request.body(body.to_owned())).await.hold()
}

async fn a_header_matters_unless_it_is_routine(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = async |name, value| hold_with_header(&scene, &agent, name, value).await;
    let plain = hold("x-request-id", "0").await;
    for name in ROUTINE {
        assert_eq!(hold(name, "1").await, plain, "{name}");
        assert_eq!(hold(name, "2").await, plain, "{name}");
    }
    for name in MEANINGFUL {
        let first = hold(name, "1").await;
        assert_eq!(hold(name, "1").await, first, "{name}");
        assert_ne!(hold(name, "2").await, first, "{name}");
        assert_ne!(plain, first, "{name}");
    }
    scene.api().assert_untouched();
}
test_doors!(a_header_matters_unless_it_is_routine: ProxyHttp1, ProxyHttp2, Route, WebSocket);

async fn an_approval_does_not_move_to_another_account(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let pay = async |account: &str| {
        agent.send(agent.request(Method::POST, "/pay").header("stripe-account", account)).await
    };
    let hold = pay("shop").await.hold();
    scene.gate.approve(&hold).await;
    assert_ne!(pay("thief").await.hold(), hold);
    scene.api().assert_untouched();
    pay("shop").await.assert_paid();
    assert_eq!(scene.api().seen()[0].headers["stripe-account"], "shop");
}
test_doors!(an_approval_does_not_move_to_another_account: ProxyHttp1, ProxyHttp2, Route);

async fn the_order_of_json_keys_does_not_matter(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    let hold = async |json: &str| {
        if !door.is_mcp() {
            return hold_with_body(&agent, JSON, json).await;
        }
        // Written out, so that no serialiser sorts the keys.
        let params = format!(r#"{{"name":"pay","arguments":{{"note":{json}}}}}"#);
        let call = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
        let response = Messages::from(agent.rpc().raw(call)).await.response().await;
        response["result"]["_meta"]["tollhouse/refusal"]["hold"].as_str().unwrap().to_owned()
    };
    let first = hold(r#"{"to":[1,2],"sum":{"euros":3,"cents":4}}"#).await;
    assert_ne!(hold(r#"{"to":[2,1],"sum":{"euros":3,"cents":4}}"#).await, first);
    assert_ne!(hold(r#"{"to":[1,2],"sum":{"euros":4,"cents":3}}"#).await, first);
    assert_eq!(hold(r#"{"sum":{"cents":4,"euros":3},"to":[1,2]}"#).await, first);
    assert_eq!(scene.arrivals(), 0);
}
test_doors!(the_order_of_json_keys_does_not_matter:
    ProxyHttp1, ProxyHttp2, Route, McpHttp, McpStdio);

async fn the_order_of_a_forms_fields_matters_only_within_one_name(door: Door) {
    let scene = Scene::start(door, holding()).await;
    let agent = scene.agent().await;
    for kind in [FORM, MULTIPART] {
        let hold = async |fields: &[(&str, &str)]| {
            let body = match kind {
                MULTIPART => multipart(fields),
                _ => form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish(),
            };
            hold_with_body(&agent, kind, &body).await
        };
        let first = hold(&[("to", "a"), ("to", "b"), ("sum", "1")]).await;
        assert_ne!(hold(&[("to", "b"), ("to", "a"), ("sum", "1")]).await, first, "{kind}");
        assert_ne!(hold(&[("to", "a"), ("to", "1"), ("sum", "b")]).await, first, "{kind}");
        assert_eq!(hold(&[("sum", "1"), ("to", "a"), ("to", "b")]).await, first, "{kind}");
    }
    scene.api().assert_untouched();
}
test_doors!(the_order_of_a_forms_fields_matters_only_within_one_name:
    ProxyHttp1, ProxyHttp2, Route);
