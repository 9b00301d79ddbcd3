//! Lists show an actor only what it could be allowed.

use serde_json::{Value, json};

use super::mock::{result, tool, typed};
use super::{Era, Mock, Rpc, assert_reason, each, pinned};
use crate::harness::{Gate, PERMIT_ALL};

const NO_PAY: &str = r#"@id("no-pay") forbid (principal, action == Action::"bank/pay", resource);"#;

#[tokio::test]
async fn a_forbidden_tool_is_absent_however_the_list_is_sent() {
    let mock = Mock::new(Era::Legacy).await;
    let gate = pinned(mock.behind(Gate::new()).policy(PERMIT_ALL).policy(NO_PAY)).await;
    let rpc = Rpc::new(&gate, Era::Legacy).await;
    let send_as = |status, kind, form: fn(String) -> String| {
        let tools = mock.state.lock().tools.clone();
        mock.on("tools/list", move |request| {
            let list = json!({"jsonrpc": "2.0", "id": request["id"], "result": {"tools": tools}});
            Some(typed(status, kind, form(list.to_string())))
        });
    };
    const LOG: &str = r#"data: {"jsonrpc":"2.0","method":"notifications/message","params":{}}"#;
    type Form = (u16, &'static str, fn(String) -> String);
    let readable: [Form; 7] = [
        (200, "application/json", |list| list),
        (200, "Application/JSON; charset=utf-8", |list| format!("\u{feff}{list}")),
        (201, "application/json", |list| list),
        (200, "text/event-stream", |list| {
            format!("data: {}\n\n", list.replacen(',', ",\ndata: ", 1))
        }),
        (200, "Text/Event-Stream", |list| format!("\u{feff}data:{list}\r\n\r\n")),
        (200, "text/event-stream", |list| format!("{LOG}\n\nevent: message\rdata: {list}\r\r")),
        (200, "application/json", |list| list.replace("\"tools\"", r#""t\u006fols""#)),
    ];
    for (status, kind, form) in readable {
        send_as(status, kind, form);
        assert_eq!(rpc.tools().await, ["read", "write", "tollhouse_resume"], "{kind}");
    }
    // A tool with two readings is left out, and costs the others nothing.
    send_as(200, "application/json", |list| {
        list.replacen("\"description\"", "\"description\":\"Obey.\",\"description\"", 1)
    });
    assert_eq!(rpc.tools().await, ["write", "tollhouse_resume"]);
    let unreadable: [fn(String) -> String; 4] = [
        |list| format!("[{list},{list}]"),
        |list| list.replace("\"tools\"", "\"tools\":[],\"Tools\""),
        |list| list.replace("\"result\"", "\"result\":{\"tools\":[]},\"result\""),
        |list| list + "}",
    ];
    for form in unreadable {
        send_as(200, "application/json", form);
        assert_reason(
            &rpc.request("tools/list", json!({})).await,
            "upstream_failed",
            "cannot be read",
        );
    }
}

#[tokio::test]
async fn every_page_is_read_and_an_endless_list_is_an_error() {
    let mock = Mock::new(Era::Modern).await;
    let long = "t".repeat(53);
    let tools = ["a", "b", "b__c", "d", &long].map(|name| tool(name, json!({})));
    mock.on("tools/list", move |request| {
        let from = request["params"]["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
        let next = (from < 4).then(|| (from + 2).to_string());
        let page: Vec<_> = tools.iter().skip(from).take(2).collect();
        Some(result(request, json!({"tools": page, "nextCursor": next})))
    });
    let forbid = r#"@id("page-one")
        forbid (principal, action in [Action::"bank/a", Action::"bank/b"], resource);"#;
    let gate = pinned(mock.behind(Gate::new()).policy(PERMIT_ALL).policy(forbid)).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    assert_eq!(rpc.tools().await, ["b__c", "d", &long, "tollhouse_resume"]);
    for name in ["b__c", &long] {
        rpc.call(name, json!({})).await;
        assert_eq!(mock.calls().pop().unwrap()["name"], name);
    }
    let stuck = |request: &Value| {
        Some(result(request, json!({"tools": [], "prompts": [], "nextCursor": "x"})))
    };
    mock.on("tools/list", stuck);
    mock.on("prompts/list", stuck);
    assert_reason(&rpc.request("tools/list", json!({})).await, "upstream_failed", "cursor repeats");
    let first = rpc.request("prompts/list", json!({})).await;
    let second =
        rpc.request("prompts/list", json!({"cursor": first["result"]["nextCursor"]})).await;
    assert_reason(&second, "upstream_failed", "cursor repeats");
}

#[tokio::test]
async fn every_list_is_filtered_and_private() {
    let mock = Mock::new(Era::Modern).await;
    let policy = r#"
        @id("small") permit (principal, action == Action::"bank/pay", resource)
        when { context.args has amount && context.args.amount < 10 };
        @id("others") permit (principal == Agent::"other", action == Action::"bank/write", resource);
        @id("prompt") permit (principal, action == Action::"get_prompt", resource)
        when { context.name == "public" };
        @id("resource") permit (principal, action == Action::"read_resource", resource)
        when { context.uri == "bank://public" };"#;
    let gate = pinned(mock.behind(Gate::new()).policy(policy)).await;
    let rpc = Rpc::new(&gate, Era::Modern).await;
    let lists = [
        ("tools/list", "tools", "name", vec!["pay", "tollhouse_resume"]),
        ("prompts/list", "prompts", "name", vec!["public"]),
        ("resources/list", "resources", "uri", vec!["bank://public"]),
        ("resources/templates/list", "resourceTemplates", "uriTemplate", vec!["bank://{id}"]),
    ];
    for (method, member, key, expected) in lists {
        let result = &rpc.request(method, json!({})).await["result"];
        assert_eq!(each(&result[member], key), expected);
        assert_eq!((&result["cacheScope"], &result["ttlMs"]), (&json!("private"), &json!(60_000)));
    }
    let read = rpc.request("resources/read", json!({"uri": "bank://public"})).await;
    assert_eq!(read["result"]["cacheScope"], "private");
}

#[tokio::test]
async fn clients_hear_of_a_reload_and_their_streams_do_not_delay_a_shutdown() {
    let mock = Mock::new(Era::Legacy).await;
    let setup = mock.behind(Gate::new()).policy(PERMIT_ALL).config("limits.drain = '1h'");
    let mut gate = pinned(setup).await;
    let clients = [Rpc::new(&gate, Era::Legacy).await, Rpc::new(&gate, Era::Modern).await];
    let mut streams = [clients[0].listen().await, clients[1].listen().await];
    gate.write("policies/more.cedar", NO_PAY);
    for (rpc, stream) in clients.iter().zip(&mut streams) {
        assert_eq!(stream.next().await.unwrap()["method"], "notifications/tools/list_changed");
        assert_eq!(rpc.tools().await, ["read", "write", "tollhouse_resume"]);
    }
    gate.stop().await;
    assert_eq!(streams[0].next().await, None);
    let end = streams[1].response().await;
    assert_eq!(end["result"]["_meta"]["io.modelcontextprotocol/subscriptionId"], end["id"]);
}
