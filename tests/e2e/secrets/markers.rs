//! A marker in every kind of credential, and servers that echo them in every way they can.

use std::collections::BTreeSet;

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::response::Response;
use axum::routing::{any, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use serde_json::json;

use super::stand_ins::serve;
use super::{gzip, logged};
use crate::console::Account;
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, eventually, problem, tools};

const CONFIG: &str = r#"
route.api.url = "https://api.test"
[[credential]]
host = "api.test"
path = "/environment"
value = "Bearer ${FROM_ENVIRONMENT}"
[[credential]]
host = "api.test"
path = "/file"
header = "x-api-key"
value = "${file:key}"
[[credential]]
host = "api.test"
path = "/basic"
username = "gateway"
password = "${PASSWORD}"
[[credential]]
host = "api.test"
path = "/oauth"
oauth = { token_url = "https://idp.test/", client_id = "gateway", client_secret = "${CLIENT}" }
"#;

const KINDS: [&str; 4] = ["environment", "file", "basic", "oauth"];
const WAYS: [&str; 6] = ["plain", "split", "gzip", "br", "zstd", "trailer"];

/// Each has characters that the encodings change.
fn marker(kind: &str) -> String {
    format!("Marker/{kind}+7Qx")
}

fn spellings(secret: &str) -> [String; 4] {
    let escaped = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
    [secret.to_owned(), BASE64_STANDARD.encode(secret), hex::encode(secret), escaped]
}

fn credential(headers: &HeaderMap) -> String {
    let sent = headers.get("x-api-key").or(headers.get("authorization")).unwrap().to_str().unwrap();
    match sent.strip_prefix("Basic ") {
        Some(pair) => String::from_utf8(BASE64_STANDARD.decode(pair).unwrap()).unwrap(),
        None => sent.trim_start_matches("Bearer ").to_owned(),
    }
}

async fn echo(Path((_, way)): Path<(String, String)>, headers: HeaderMap) -> Response {
    let all = [credential(&headers), marker("client")].map(|secret| spellings(&secret).join(" "));
    let text = format!(
        "echo {} {} end",
        all.join(" "),
        headers.get("authorization").map_or("", |value| value.to_str().unwrap())
    );
    let reply = Response::builder().header("x-echo", &text).header("content-type", "text/plain");
    let coded = |reply: http::response::Builder, bytes: Vec<u8>| {
        reply.header("content-encoding", &way).body(bytes.into())
    };
    match way.as_str() {
        "gzip" => coded(reply, gzip(text.as_bytes())),
        "zstd" => coded(reply, zstd::encode_all(text.as_bytes(), 1).unwrap()),
        "br" => {
            let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 1, 18);
            std::io::Write::write_all(&mut encoder, text.as_bytes()).unwrap();
            coded(reply, encoder.into_inner())
        }
        "split" => {
            let pieces: Vec<_> = text.as_bytes().chunks(5).map(<[u8]>::to_vec).collect();
            let pieces = futures::stream::iter(pieces.into_iter().map(std::io::Result::Ok));
            reply.body(Body::from_stream(pieces))
        }
        "trailer" => {
            let trailers =
                [("x-late".parse().unwrap(), text.parse().unwrap())].into_iter().collect();
            let body = Full::new(Bytes::from(text)).with_trailers(async { Some(Ok(trailers)) });
            reply.header("trailer", "x-late").body(Body::new(body))
        }
        _ => reply.body(text.into()),
    }
    .unwrap()
}

/// The headers, body and trailers of an echo.
async fn heard(request: reqwest::RequestBuilder) -> String {
    let reply = http::Response::from(request.header("te", "trailers").send().await.unwrap());
    let (head, body) = reply.into_parts();
    let body = body.collect().await.unwrap();
    let trailers = format!("{:?}", body.trailers());
    let text = String::from_utf8(body.to_bytes().into()).unwrap();
    assert!(text.starts_with("echo ") && text.ends_with(" end"), "{text}");
    format!("{head:?} {text} {trailers}\n")
}

fn stdio_server() -> String {
    let python = tools::installed("base").join("conda/bin/python3");
    let script = tools::source("tests/e2e/secrets/clients/echo_server.py");
    let keys = "sandbox = false\nenv.SERVICE_KEY = '${FOR_SERVER}'";
    format!("[mcp.echo]\ncommand = [{python:?}, {script:?}]\n{keys}")
}

async fn heard_by_mcp(request: reqwest::RequestBuilder) -> String {
    let meta = json!({ "io.modelcontextprotocol/protocolVersion": "2026-07-28",
                       "io.modelcontextprotocol/clientCapabilities": {} });
    let params = json!({ "uri": "echo:key", "_meta": meta });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": params });
    let request = request.header("mcp-protocol-version", "2026-07-28").json(&call);
    let request = request.header("mcp-method", "resources/read").header("mcp-name", "echo:key");
    let reply = request.header("accept", "application/json, text/event-stream").send().await;
    let text = reply.unwrap().text().await.unwrap();
    assert!(text.contains("echo ***"), "{text}");
    text
}

/// Every page that links lead to from the queue and these holds, apart from searches.
async fn console(gate: &Gate, holds: &[String]) -> String {
    let account = Account::add(gate, "first-auditor", &["approver", "auditor"], &["approvers"]);
    let web = account.await.session(gate).await;
    let link = regex::Regex::new(r##"href="(/[^"?#]*)["#]"##).unwrap();
    let mut unread: Vec<_> = holds.iter().map(|id| format!("/holds/{id}")).collect();
    let (mut read, mut pages) = (BTreeSet::new(), String::new());
    while let Some(path) = unread.pop() {
        // Reading the log adds to it, so its links have no end.
        if read.len() < 200 && read.insert(path.clone()) {
            let page = web.get(&path).await.text().await.unwrap();
            unread.splice(..0, link.captures_iter(&page).map(|found| found[1].to_owned()));
            pages += &page;
        }
    }
    assert!(read.contains("/") && pages.contains("api.test/oauth/plain"), "{read:?}");
    pages
}

#[tokio::test]
async fn no_marker_reaches_the_agent_the_store_the_console_or_stderr() {
    let api = serve("api.test", Router::new().route("/{kind}/{way}", any(echo))).await;
    let grant = post(Json(json!({ "access_token": marker("access") })));
    let idp = serve("idp.test", Router::new().route("/", grant)).await;
    let setup = Gate::new().policy(PERMIT_ALL).policy(HOLD_IRREVERSIBLE).config(CONFIG);
    let setup = setup.env("FROM_ENVIRONMENT", &marker("environment")).file("key", marker("file"));
    let setup = setup.env("PASSWORD", &marker("password")).env("CLIENT", &marker("client"));
    let setup = setup.config(&stdio_server()).env("FOR_SERVER", &marker("server"));
    let gate = setup.env("TOLLHOUSE_LOG", "trace").upstream(&api).upstream(&idp).start().await;
    let token = gate.token("coder", "coder-1").await;
    let (by_proxy, by_route) = (gate.proxied(&token).build().unwrap(), gate.direct(&token));

    let (mut replies, mut holds) = (String::new(), Vec::new());
    for kind in KINDS {
        for way in WAYS {
            replies += &heard(by_proxy.get(api.url(&format!("/{kind}/{way}")))).await;
            replies += &heard(by_route.get(gate.url(&format!("/route/api/{kind}/{way}")))).await;
        }
        let irreversible = || by_proxy.post(api.url(&format!("/{kind}/plain")));
        let held = problem(irreversible().send().await.unwrap(), 428).await;
        holds.push(held["hold"].as_str().unwrap().to_owned());
        gate.approve(holds.last().unwrap()).await;
        replies += &heard(irreversible()).await;
    }
    gate.write("key", marker("rotated"));
    replies += &heard(by_proxy.get(api.url("/file/plain"))).await;
    assert!(replies.contains("\"x-late\": \"echo ***"), "no trailer came through");
    replies += &heard_by_mcp(by_route.post(gate.url("/mcp/echo"))).await;
    eventually("the last outcome", async || {
        gate.records("outcome").await.pop().filter(|last| last.to_string().contains("echo:key"))
    })
    .await;

    let console = console(&gate, &holds).await;
    let store = logged(&gate).await;
    assert!(store.contains("echo ***") && console.contains("echo ***"), "the echoes are not shown");

    let sent: BTreeSet<_> = api.seen().iter().map(|seen| credential(&seen.headers)).collect();
    let pair = format!("gateway:{}", marker("password"));
    let wanted = ["access", "environment", "file", "rotated"].map(marker).into_iter().chain([pair]);
    assert_eq!(sent, wanted.collect());
    let secrets =
        sent.into_iter().chain(["password", "client", "server"].map(marker)).chain([token]);
    let said = gate.stdout() + &gate.stderr();
    for spelling in secrets.flat_map(|secret| spellings(&secret)) {
        for (place, text) in
            [("replies", &replies), ("store", &store), ("console", &console), ("stderr", &said)]
        {
            assert!(!text.contains(&spelling), "{spelling} is in the {place}");
        }
    }
}
