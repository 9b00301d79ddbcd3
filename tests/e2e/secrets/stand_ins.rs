//! Servers on loopback that answer as the public services do, under their names.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::gzip;
use crate::harness::{Upstream, run, server_tls, tools};

pub const GITHUB_TOKEN: &str = "marker-github-5e0c7a91";

pub async fn serve(host: &str, app: Router) -> Upstream {
    Upstream::serve(host, Some(server_tls(host)), app).await
}

/// `git http-backend`, serving the repositories under `root` to whoever has [`GITHUB_TOKEN`].
pub async fn github(root: &Path) -> Upstream {
    serve("github.com", Router::new().fallback(backend).with_state(root.to_owned())).await
}

async fn backend(State(root): State<PathBuf>, request: Parts, body: Bytes) -> Response {
    let header = |name| request.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let pair = BASE64_STANDARD.encode(format!("x-access-token:{GITHUB_TOKEN}"));
    if header("authorization") != format!("Basic {pair}") {
        return http::StatusCode::UNAUTHORIZED.into_response();
    }
    let mut cgi = tools::clean("git");
    cgi.arg("http-backend").env("GIT_PROJECT_ROOT", root).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "gateway"),
        ("REQUEST_METHOD", request.method.as_str()),
        ("PATH_INFO", request.uri.path()),
        ("QUERY_STRING", request.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("HTTP_GIT_PROTOCOL", header("git-protocol")),
    ]);
    let mut cgi = cgi.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = cgi.stdin.take().unwrap();
    let feed = async move { input.write_all(&body).await };
    let output = tokio::join!(feed, cgi.wait_with_output()).1.unwrap().stdout;
    let (head, body) = output.split_at(memchr::memmem::find(&output, b"\r\n\r\n").unwrap() + 4);
    let mut response = Response::builder();
    for (name, value) in str::from_utf8(head).unwrap().lines().filter_map(|l| l.split_once(": ")) {
        response = match name {
            "Status" => response.status(value.split(' ').next().unwrap()),
            _ => response.header(name, value),
        };
    }
    response.body(Body::from(body.to_vec())).unwrap()
}

/// PyPI's index and files, and npm's registry, each with one package.
pub async fn registries(folder: &Path) -> [Upstream; 3] {
    const WHEEL: &str = "tiny-1.0-py3-none-any.whl";
    let script = tools::source("tests/e2e/secrets/clients/packages.py");
    run(tools::python("sdks").arg(script).current_dir(folder)).await.ok();
    let file = |name| get(Bytes::from(std::fs::read(folder.join(name)).unwrap()));
    let link = format!("<a href='https://files.pythonhosted.org/packages/{WHEEL}'>{WHEEL}</a>");
    let dist = json!({ "tarball": "https://registry.npmjs.org/@acme/tiny/-/tiny-1.0.0.tgz" });
    let packument = json!({
        "name": "@acme/tiny",
        "dist-tags": { "latest": "1.0.0" },
        "versions": { "1.0.0": { "name": "@acme/tiny", "version": "1.0.0", "dist": dist } },
    });
    let compressed = [("content-type", "application/json"), ("content-encoding", "gzip")];
    let npm = Router::new()
        .route("/@acme%2ftiny", get((compressed, gzip(packument.to_string().as_bytes()))))
        .route("/@acme/tiny/-/tiny-1.0.0.tgz", file("tiny-1.0.0.tgz"))
        .route("/-/npm/v1/security/advisories/bulk", post(Json(json!({}))));
    let files = Router::new().route(&format!("/packages/{WHEEL}"), file(WHEEL));
    [
        serve("pypi.org", Router::new().route("/simple/tiny/", get(Html(link)))).await,
        serve("files.pythonhosted.org", files).await,
        serve("registry.npmjs.org", npm).await,
    ]
}

/// Anthropic's and OpenAI's, each of which streams `Hel` and `lo`.
pub async fn models() -> [Upstream; 2] {
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({ "id": "m", "type": "message", "role": "assistant", "content": [],
                          "model": "m", "usage": usage });
    let delta = |text| {
        json!({ "type": "content_block_delta", "index": 0,
                "delta": { "type": "text_delta", "text": text } })
    };
    let anthropic = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0,
                "content_block": { "type": "text", "text": "" } }),
        delta("Hel"),
        delta("lo"),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_stop" }),
    ];
    let named =
        |data: Value| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap());
    let chunk = |text| json!({ "choices": [{ "index": 0, "delta": { "content": text } }] });
    let openai = [chunk("Hel").to_string(), chunk("lo").to_string(), "[DONE]".into()];
    let openai = openai.map(|data| format!("data: {data}\n\n"));
    [
        serve("api.anthropic.com", streaming("/v1/messages", anthropic.map(named).into())).await,
        serve("api.openai.com", streaming("/v1/chat/completions", openai.into())).await,
    ]
}

fn streaming(path: &str, events: Vec<String>) -> Router {
    let answer = async move |_: Bytes| {
        let events = futures::stream::iter(events.into_iter().map(std::io::Result::Ok));
        ([("content-type", "text/event-stream")], Body::from_stream(events))
    };
    Router::new().route(path, post(answer))
}
