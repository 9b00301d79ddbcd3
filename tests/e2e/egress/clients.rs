//! Real clients, with nothing set but the proxy and the CA.

use axum::Router;

use super::{column, h2_server, open_gate, refusal_codes};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Upstream, run, tools};

const NO_SECRETS: &str = r#"
@id("no-secrets") forbid (principal, action in Action::"http", resource)
when { context.path like "/secret*" };"#;

#[tokio::test]
async fn curl_and_python_meet_each_verdict() {
    let api = Upstream::tls("api.test").await;
    let policy = [PERMIT_ALL, HOLD_IRREVERSIBLE, NO_SECRETS].concat();
    let gate = Gate::new().policy(&policy).upstream(&api).start().await;
    let token = gate.token("coder", "coder-1").await;
    let with_token = gate.proxy_url(&token);
    for client in ["curl", "python"] {
        let ask = async |proxy: &str, method: &str, path: &str| {
            let mut command = if client == "curl" {
                let mut curl = tools::clean("curl");
                curl.args(["-s", "-w", " %{http_connect} %{http_code}", "-X", method]);
                curl
            } else {
                let mut python = tools::clean(tools::installed("base").join("conda/bin/python"));
                python.arg(tools::source("tests/e2e/egress/fetch.py")).arg(method);
                python
            };
            command.env("HTTPS_PROXY", proxy).env("SSL_CERT_FILE", gate.ca_file());
            let ran = run(command.arg(api.url(path))).await;
            assert_eq!(ran.stderr, "");
            ran.stdout
        };
        let status = |said: &str, code: &str| {
            assert!(said.starts_with(code) || said.ends_with(code), "{client}: {said}");
        };
        assert!(ask(&gate.url(""), "GET", "/a").await.contains("407"), "{client}");
        let allowed = ask(&with_token, "GET", "/a").await;
        status(&allowed, "200");
        assert!(allowed.contains("ok GET /a"), "{allowed}");
        let denied = ask(&with_token, "GET", "/secret").await;
        status(&denied, "403");
        assert!(denied.contains(r#""rule":"no-secrets""#), "{denied}");
        let held = ask(&with_token, "DELETE", "/a").await;
        status(&held, "428");
        assert!(held.contains(r#""hold":""#), "{held}");
    }
    assert_eq!(api.seen().iter().map(|seen| &seen.target).collect::<Vec<_>>(), ["/a", "/a"]);
    assert_eq!(refusal_codes(&gate).await, ["unauthenticated"; 2]);
    let verdicts = column(&gate.records("decision").await, "verdict");
    assert_eq!(verdicts, ["allow", "deny", "hold"].repeat(2));
}

#[tokio::test]
async fn clients_that_wait_for_a_challenge_get_through() {
    let refs = "001e# service=git-upload-pack\n0000\
                003d1111111111111111111111111111111111111111 refs/heads/main\n0000";
    let kind = [("content-type", "application/x-git-upload-pack-advertisement")];
    let api = h2_server("git.test", Router::new().fallback((kind, refs))).await;
    let gate = open_gate(&api).await;
    let token = gate.token("coder", "coder-1").await;

    let url = api.url("/app.git");
    let mut curl = gate.sandboxed("curl", &token);
    let said = run(curl.args(["-sf", "--proxy-anyauth", "-w", "%{num_connects}", &url])).await.ok();
    assert_eq!(said, format!("{refs}1"), "the second CONNECT must use the same socket");
    let mut git = gate.sandboxed("git", &token);
    let listed = run(git.current_dir(gate.folder()).args(["ls-remote", &url])).await.ok();
    assert!(listed.ends_with("refs/heads/main\n"), "{listed}");
}

#[tokio::test]
async fn node_fetches_through_the_proxy() {
    let (secure, plain) = (Upstream::tls("api.test").await, Upstream::plain("plain.test").await);
    let gate = Gate::new().policy(PERMIT_ALL).upstream(&secure).upstream(&plain).start().await;
    let token = gate.token("coder", "coder-1").await;
    let mut node = gate.sandboxed(tools::installed("base").join("conda/bin/node"), &token);
    let script = "for (const url of ['https://api.test/@acme%2fpkg', 'http://plain.test/b'])
                      console.log(await (await fetch(url)).text())";
    node.env("NODE_USE_ENV_PROXY", "1").args(["--input-type=module", "-e", script]);
    assert_eq!(run(&mut node).await.ok(), "ok GET /@acme%2fpkg\nok GET /b\n");
}
