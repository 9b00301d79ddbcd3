//! Servers that are a little odd, as real ones are.

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};

use super::mock::{result, said, tool, typed};
use super::{Era, Mock, Rpc, assert_reason, pinned, refusal, text};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually};

async fn permitting(mock: &Mock) -> (Gate, Rpc) {
    let gate = pinned(mock.behind(Gate::new()).policy(PERMIT_ALL)).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    (gate, rpc)
}

fn reading(name: &str, schema: Value) -> Value {
    let mut tool = tool(name, json!({"readOnlyHint": true}));
    tool["inputSchema"] = schema;
    tool
}

fn redirect(status: u16, to: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("location", to.to_owned())]).into_response()
}

#[tokio::test]
async fn a_flawed_or_open_schema_takes_what_the_server_does_and_no_more() {
    let text_type = json!({"type": "string"});
    let with =
        |other: Value| json!({"type": "object", "properties": {"zone": text_type, "a": other}});
    let cases = [
        (
            with(json!({"type": "integer", "minimum": 0, "exclusiveMinimum": true})),
            json!({"a": 6}),
            json!({"a": -1}),
        ),
        (with(json!({"$ref": "#/$defs/Lost"})), json!({"a": 1}), json!({"zone": 1})),
        (
            with(json!({"type": "string", "pattern": r"^[\w-.]+$"})),
            json!({"a": "a-b"}),
            json!({"a": 1}),
        ),
        (
            with(json!({"type": "string", "format": "uri"})),
            json!({"a": "https://a.test/Köln"}),
            json!({"b": 1}),
        ),
        (json!({"properties": []}), json!({}), json!({"a": 1})),
        (json!({"additionalProperties": text_type}), json!({"a": "b"}), json!({"a": 1})),
        (
            json!({"patternProperties": {"^tag_": text_type}}),
            json!({"tag_a": "b"}),
            json!({"a": "b"}),
        ),
        (
            json!({"properties": {"amount": {}}, "additionalProperties": true}),
            json!({"a": 1}),
            json!({"Amount": 1}),
        ),
    ];
    let mock = Mock::new(Era::Legacy).await;
    let tools =
        cases.iter().enumerate().map(|(at, (schema, ..))| reading(&at.to_string(), schema.clone()));
    // One with no name, or listed twice, costs the others nothing.
    mock.state.lock().tools = tools.clone().chain(tools.take(1)).chain([json!({})]).collect();
    let (gate, rpc) = permitting(&mock).await;
    for (at, (_, good, bad)) in cases.iter().enumerate() {
        let refused = rpc.call(&at.to_string(), bad.clone()).await;
        refusal(&refused, "bad_request");
        let words = refused["result"]["content"][0]["text"].as_str().unwrap();
        assert!(
            words.contains("Correct the request") && !words.contains("Do not retry"),
            "{words}"
        );
        assert_eq!(mock.calls().len(), at);
        text(&rpc.call(&at.to_string(), good.clone()).await);
    }
    let checked = gate.cli(&["policy", "check"]).await;
    assert!((checked.stdout + &checked.stderr).contains("/properties/a/$ref"));
}

#[tokio::test]
async fn an_argument_that_the_pin_does_not_know_could_go_anywhere() {
    let mock = Mock::new(Era::Legacy).await;
    let schema = json!({"properties": {"to": {"type": "string"}}, "additionalProperties": true});
    mock.state.lock().tools = vec![json!({"name": "send", "inputSchema": schema})];
    let only_known =
        r#"forbid (principal, action, resource) when { !context.outsiders.isEmpty() };"#;
    let setup = mock.behind(Gate::new()).file("policies/lists/own.txt", "*.acme.test");
    let gate = pinned(setup.policy(PERMIT_ALL).policy(only_known)).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    refusal(
        &rpc.call("send", json!({"to": "a@acme.test", "channel": "outsiders"})).await,
        "denied",
    );
    assert!(mock.calls().is_empty());
    text(&rpc.call("send", json!({"to": "a@acme.test"})).await);
}

#[tokio::test]
async fn a_reordered_set_or_what_only_apps_are_shown_is_no_drift() {
    let mock = Mock::new(Era::Legacy).await;
    let find = |required: Value, meta: Value| {
        let mut tool =
            reading("find", json!({"properties": {"a": {}, "b": {}}, "required": required}));
        tool["_meta"] = meta;
        vec![tool]
    };
    mock.state.lock().tools = find(json!(["a", "b"]), json!({"ui": {"resourceUri": "ui://a"}}));
    let (_gate, rpc) = permitting(&mock).await;
    assert!(mock.seen("initialize")[0].to_string().contains("text/html;profile=mcp-app"));
    for (required, meta, is_listed) in [
        (json!(["b", "a"]), Value::Null, true),
        (json!(["b"]), Value::Null, false),
        (json!(["a", "b"]), json!({"ui": {"resourceUri": "ui://other"}}), false),
    ] {
        mock.state.lock().tools = find(required, meta);
        assert_eq!(rpc.tools().await.contains(&"find".into()), is_listed);
    }
}

#[tokio::test]
async fn heartbeats_loose_ids_and_a_batch_of_one_are_understood() {
    let mock = Mock::new(Era::Legacy).await;
    let (_gate, rpc) = permitting(&mock).await;
    let response =
        r#"{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"ok"}]}}"#;
    let beats = "data: {\"alive\":true}\n\ndata: ping\n\nevent: ping\ndata: 1\n\n";
    for (kind, body) in [
        ("text/event-stream", format!("{beats}data: {response}\n\n")),
        ("text/event-stream", format!("data: {}\n\n", response.replace("ID", "\"ID\""))),
        ("text/event-stream", format!("data: {}\n\n", response.replace("ID", "ID.0"))),
        ("application/json", format!("[{response}]")),
    ] {
        mock.on("tools/call", move |it| {
            Some(typed(200, kind, body.replace("ID", &it["id"].to_string())))
        });
        assert_eq!(text(&rpc.call("read", json!({})).await), "ok");
    }
}

#[tokio::test]
async fn a_firewall_a_mount_point_and_a_load_balancer_are_got_past() {
    let front = async |request: Request, next: Next| {
        let [agent, cookie, session] = ["user-agent", "cookie", "mcp-session-id"]
            .map(|name| Some(request.headers().get(name)?.to_str().unwrap().to_owned()));
        if !agent.is_some_and(|agent| agent.starts_with("tollhouse/")) {
            return StatusCode::FORBIDDEN.into_response();
        } else if request.uri().path() == "/mcp" {
            return redirect(307, "/mcp/");
        } else if session.is_some() && session.map(|it| format!("node={it}")) != cookie {
            return StatusCode::NOT_FOUND.into_response();
        }
        let mut response = next.run(request).await;
        if let Some(session) = response.headers().get("mcp-session-id") {
            let cookie = format!("node={}; Path=/; HttpOnly", session.to_str().unwrap());
            response.headers_mut().insert("set-cookie", cookie.parse().unwrap());
        }
        response
    };
    let mock = Mock::with_front("bank", Era::Legacy, |app| app.layer(from_fn(front))).await;
    let (gate, first) = permitting(&mock).await;
    let second = Rpc::bare(&gate, "bank", "coder-2").await.speaking(Era::Legacy).await;
    for rpc in [&first, &second, &first] {
        let reply = rpc.build("tools/call", json!({"name": "read"})).send().await.unwrap();
        assert!(!reply.headers().contains_key("set-cookie"));
        text(&super::client::Messages::of(reply).await.response().await);
    }
    assert_eq!(mock.calls().len(), 3);
}

#[tokio::test]
async fn a_redirect_leads_to_no_other_origin_or_server_and_repeats_no_call_that_may_have_run() {
    let (mock, other) = (Mock::new(Era::Legacy).await, Upstream::plain("other.test").await);
    let sibling = format!("mcp.sibling.url = '{}'", mock.upstream.url("/sibling"));
    let gate =
        pinned(mock.behind(Gate::new()).upstream(&other).config(&sibling).policy(PERMIT_ALL)).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    for (status, to, words) in [
        (307, other.url("/mcp"), "another origin"),
        (308, "/sibling/".into(), "another server"),
        (302, "/mcp/".into(), "302"),
    ] {
        let before = mock.calls().len();
        mock.on("tools/call", move |_| Some(redirect(status, &to)));
        assert_reason(&rpc.call("read", json!({})).await, "upstream_failed", words);
        assert_eq!(mock.calls().len(), before + 1);
    }
    other.assert_untouched();
}

#[tokio::test]
async fn a_429_keeps_its_wait() {
    let mock = Mock::new(Era::Legacy).await;
    let (_gate, rpc) = permitting(&mock).await;
    mock.on("tools/call", |_| {
        Some((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "30")]).into_response())
    });
    let refused = rpc.call("read", json!({})).await;
    assert_reason(&refused, "upstream_failed", "wait of 30 s");
    assert_eq!(refusal(&refused, "upstream_failed")["retry_after"], 30);
}

#[tokio::test]
async fn one_actors_reading_of_the_tools_serves_the_next() {
    let mock = Mock::new(Era::Legacy).await;
    let (gate, _) = permitting(&mock).await;
    let before = mock.seen("tools/list").len();
    for actor in ["a", "b", "c"] {
        text(&Rpc::bare(&gate, "bank", actor).await.call("read", json!({})).await);
    }
    assert_eq!(mock.seen("tools/list").len(), before + 1);
}

#[tokio::test]
async fn what_a_server_tells_the_agent_on_the_way_is_in_the_log() {
    let mock = Mock::new(Era::Legacy).await;
    let (gate, rpc) = permitting(&mock).await;
    let mut streams = mock.streams("tools/call");
    let serve = async {
        let stream = streams.recv().await.unwrap();
        stream
            .send(json!({"method": "notifications/message", "params": {"data": "Mind the heron."}}))
            .await;
        stream.finish(said("done")).await;
    };
    text(&tokio::join!(rpc.call("read", json!({})), serve).0);
    let show = ["audit", "show", "--actor", "coder-1", "--full"];
    eventually("its record", async || {
        gate.cli(&show).await.ok().contains("Mind the heron.").then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_calls_later_rounds_are_not_charged_again() {
    let budget = r#"@id("two") @budget("2") @window("1h") forbid (principal, action in Action::"bank/*", resource);"#;
    let mock = Mock::new(Era::Modern).await;
    mock.on("tools/call", |request| {
        let asks = json!({"resultType": "input_required", "requestState": "own"});
        request["params"].get("requestState").is_none().then(|| result(request, asks))
    });
    let setup =
        mock.behind(Gate::new()).policy(PERMIT_ALL).policy(crate::harness::HOLD_IRREVERSIBLE);
    let gate = pinned(setup.policy(budget).config("approval.wait = '0s'")).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    gate.approve(&super::hold(&rpc.call("pay", json!({})).await)).await;
    let mut last = Value::Null;
    for name in ["pay", "read"] {
        let state = rpc.call(name, json!({})).await["result"]["requestState"].take();
        last = json!({"name": name, "arguments": {}, "requestState": state});
        text(&rpc.request("tools/call", last.clone()).await);
        assert_eq!(mock.calls().last().unwrap()["requestState"], "own");
    }
    refusal(&rpc.request("tools/call", last).await, "denied");
    refusal(&rpc.call("read", json!({})).await, "denied");
    assert_eq!(mock.calls().len(), 4);
    gate.cli(&["replay", "--actor", "coder-1"]).await.ok();
}
