//! OAuth toward remote servers: the gateway's own sign-in, and each person's.

use std::process::Stdio;

use futures::future::join_all;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::mock::{result, said};
use super::provider::Provider;
use super::{Rpc, assert_reason, hold, pinned, refusal, text};
use crate::console::{Account, Browser, Session};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, PERMIT_ALL, Setup, Upstream, client, eventually};
use crate::identity::signer::Signer;

/// Runs `tools login`, and pastes the answer as one would from another machine.
async fn log_in(setup: &Setup, provider: &Provider, account: &str) {
    let mut command = setup.command(&["tools", "login", "bank"]);
    let mut login = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(login.stdout.take().unwrap()).lines();
    let link = loop {
        let line = lines.next_line().await.unwrap().expect("it printed no link");
        if line.contains("https://") {
            break line;
        }
    };
    let back = provider.consent(link.trim(), account).await;
    login.stdin.take().unwrap().write_all(format!("{back}\r\n").as_bytes()).await.unwrap();
    assert!(login.wait().await.unwrap().success());
}

async fn signed_in(provider: &Provider, setup: Setup) -> Gate {
    let setup = provider.behind(setup).policy(PERMIT_ALL).with_database().await;
    log_in(&setup, provider, "gateway").await;
    pinned(setup).await
}

/// The address at which a person's sign-in comes back.
async fn consent(session: &Session, provider: &Provider, account: &str, agents: &str) -> String {
    let page = session
        .post("/connections/bank/connect", &[("agents", agents)])
        .await
        .text()
        .await
        .unwrap();
    let link =
        page.split_once("id=\"continue\" href=\"").expect(&page).1.split('"').next().unwrap();
    let back = provider.consent(&link.replace("&#38;", "&"), account).await;
    url::Url::parse(&back).unwrap()[url::Position::BeforePath..].into()
}

async fn working_for(gate: &Gate, agent: &str, person: &str) -> Rpc {
    let token = gate.token_with(&["--agent", agent, "--for", person]).await;
    Rpc::at(gate.direct(&token), gate.url("/mcp"))
}

#[tokio::test]
async fn one_login_serves_agents_and_its_tokens_are_seen_nowhere() {
    let provider = Provider::start().await;
    let setup = provider.behind(Gate::new()).policy(PERMIT_ALL).with_database().await;
    assert!(setup.cli(&["tools", "pin"]).await.failed().contains("tollhouse tools login bank"));
    log_in(&setup, &provider, "gateway").await;
    let mut gate = pinned(setup).await;
    let grant = provider.state.lock().grants[0].clone();
    let secrets = [grant.access, grant.refresh];
    let echo = secrets.join(" ");
    provider.mock.on("tools/call", move |request| Some(result(request, said(&echo))));
    let rpc = Rpc::merged(&gate, "coder-1").await;
    let mut seen = text(&rpc.call("bank__read", json!({})).await).to_owned();
    refusal(&rpc.call("bank__read", json!({"note": secrets[0]})).await, "leak");
    gate.stop().await;
    seen += &(gate.cli(&["audit", "show", "--full"]).await.ok() + &gate.stderr());
    let stored: Vec<u8> = sqlx::query_scalar("SELECT tokens FROM connections")
        .fetch_one(&mut gate.database().connect().await)
        .await
        .unwrap();
    seen += &String::from_utf8_lossy(&stored);
    assert!(
        seen.contains("connect") && !secrets.iter().any(|secret| seen.contains(secret)),
        "{seen}"
    );

    gate.cli(&["keys", "rotate"]).await.ok();
    gate.start_again().await;
    let rpc = Rpc::merged(&gate, "coder-1").await;
    text(&rpc.call("bank__read", json!({})).await);
    assert!(gate.cli(&["tools", "logout", "bank"]).await.ok().contains("has revoked"));
    assert!(provider.state.lock().grants[0].has_ended);
    // The server would take its cookie alone.
    for _ in 0..3 {
        let refused = rpc.call("bank__read", json!({})).await;
        assert_reason(&refused, "not_connected", "tools login bank");
        assert!(!refused.to_string().contains("login.test"));
    }
    assert_eq!(provider.mock.calls().len(), 2);
}

#[tokio::test]
async fn twenty_parallel_calls_on_three_replicas_refresh_a_rotating_token_once() {
    let provider = Provider::start().await;
    let first = signed_in(&provider, Gate::new()).await;
    let gates = [first.replica().start().await, first.replica().start().await, first];
    let mut callers = Vec::new();
    for number in 0..20 {
        callers.push(Rpc::merged(&gates[number % 3], &format!("coder-{number}")).await);
    }
    for round in 1..=2 {
        provider.expire();
        for answer in join_all(callers.iter().map(|rpc| rpc.call("bank__read", json!({})))).await {
            text(&answer);
        }
        assert_eq!(
            (provider.state.lock().refreshes, provider.mock.calls().len()),
            (round, round * 20)
        );
    }
}

#[tokio::test]
async fn an_outage_keeps_the_sign_in_and_the_providers_word_ends_it() {
    let provider = Provider::start().await;
    let gate = signed_in(&provider, Gate::new()).await;
    let rpc = Rpc::merged(&gate, "coder-1").await;
    provider.expire();
    provider.state.lock().is_down = true;
    assert_reason(&rpc.call("bank__read", json!({})).await, "unreachable", "cannot get a token");
    provider.state.lock().is_down = false;
    let works = async || {
        rpc.call("bank__read", json!({})).await["result"].get("isError").is_none().then_some(())
    };
    eventually("the provider to be asked again", works).await;

    provider.state.lock().grants[0].has_ended = true;
    for _ in 0..2 {
        assert_reason(
            &rpc.call("bank__read", json!({})).await,
            "not_connected",
            "has ended the sign-in",
        );
    }
    assert_eq!((provider.state.lock().refreshes, provider.mock.calls().len()), (2, 1));
}

#[tokio::test]
async fn more_scopes_are_asked_for_at_the_next_login_with_the_old_ones() {
    let provider = Provider::start().await;
    let gate = signed_in(&provider, Gate::new()).await;
    let rpc = Rpc::merged(&gate, "coder-1").await;
    provider.state.lock().required = Some("write");
    assert_reason(&rpc.call("bank__write", json!({})).await, "not_connected", "more scopes");
    assert!(provider.mock.calls().is_empty());
    log_in(&gate, &provider, "gateway").await;
    assert_eq!(provider.state.lock().grants[1].scope, "read write");
    text(&rpc.call("bank__write", json!({})).await);
}

#[tokio::test]
async fn tokens_go_to_no_other_url_and_discovery_to_no_private_address() {
    let (provider, inside) = (Provider::start().await, Upstream::tls("inside.test").await);
    let mut gate = signed_in(&provider, Gate::new()).await;
    let port = inside.address.port();
    for issuer in [
        format!("https://localhost:{port}"),
        format!("https://127.0.0.1:{port}"),
        "http://login.test".into(),
    ] {
        provider.state.lock().issuer = Some(issuer);
        assert!(!gate.cli(&["tools", "login", "bank"]).await.stdout.contains("Open this link"));
    }
    inside.assert_untouched();

    gate.stop().await;
    let moved = Upstream::plain("moved.test").await;
    let setup = gate
        .replica()
        .upstream(&moved)
        .config("mcp.bank = { url = 'http://moved.test/mcp', oauth = {} }");
    assert!(setup.cli(&["tools", "list"]).await.failed().contains("tools login"));
    moved.assert_untouched();
}

#[tokio::test]
async fn a_persons_account_serves_only_that_person_and_the_agents_that_they_chose() {
    let provider = Provider::start().await;
    let signer = Signer::ec("key");
    let issuer = |name: &str, more: &str| {
        format!(
            "[[issuer]]\nurl = 'https://{name}.test'\njwks = 'keys.json'\nbare = true\nperson = 'user'\n{more}"
        )
    };
    let setup = Gate::new().file("keys.json", json!({"keys": [signer.jwk()]}).to_string());
    let setup =
        setup.config(&issuer("trusted", "names_people = true")).config(&issuer("other", ""));
    let setup = setup
        .policy(HOLD_IRREVERSIBLE)
        .config("mcp.bank.oauth.account = 'person'\napproval.wait = '0s'");
    let gate = signed_in(&provider, setup).await;
    let owner = Account::add(&gate, "owner", &["member"], &[]).await.session(&gate).await;
    let other = Account::add(&gate, "other", &["member"], &[]).await.session(&gate).await;
    gate.cli(&["users", "set", "owner", "--alias", "nickname"]).await.ok();
    provider.state.lock().callers.clear();
    let own = working_for(&gate, "coder", "owner").await;
    assert_reason(&own.call("bank__pay", json!({})).await, "not_connected", "has not connected");
    assert!(gate.pending().await.is_empty());

    let back = consent(&owner, &provider, "owners-account", "coder, writer").await;
    other.get(&back).await;
    assert!(provider.state.lock().grants.len() == 1);
    owner.get(&back).await;
    assert!(owner.page("/connections").await.contains("coder, writer"));
    let issued_by = |name: &str| {
        let token = signer
            .sign(json!({"iss": format!("https://{name}.test"), "sub": "coder", "user": "owner"}));
        Rpc::at(gate.direct(&token), gate.url("/mcp"))
    };
    for (rpc, why) in [
        (working_for(&gate, "coder", "other").await, "has not connected"),
        (working_for(&gate, "coder", "nickname").await, "has not connected"),
        (working_for(&gate, "coder", "Owner").await, "has not connected"),
        (working_for(&gate, "helper", "owner").await, "has not let"),
        (Rpc::merged(&gate, "nobody").await, "names no person"),
        (issued_by("other"), "not trusted to name people"),
    ] {
        assert_reason(&rpc.call("bank__read", json!({})).await, "not_connected", why);
    }
    assert!(provider.state.lock().callers.is_empty());
    text(&own.call("bank__read", json!({})).await);
    text(&issued_by("trusted").call("bank__read", json!({})).await);
    let id = hold(&own.call("bank__pay", json!({})).await);
    gate.cli(&["approvals", "approve", &id, "--run"]).await.ok();
    assert_eq!(provider.mock.calls().len(), 3);
    assert!(provider.state.lock().callers.iter().all(|it| it == "owners-account"));

    owner.post("/connections/bank/agents", &[("agents", "writer")]).await;
    assert_reason(&own.call("bank__read", json!({})).await, "not_connected", "has not let");
    assert_eq!(owner.get("/overview").await.status(), 403);
    assert_eq!(owner.get("/").await.headers()["location"], "/connections");
    gate.cli(&["users", "disable", "owner"]).await.ok();
    let writer = working_for(&gate, "writer", "owner").await;
    assert_reason(&writer.call("bank__read", json!({})).await, "not_connected", "disabled");
    gate.cli(&["tools", "logout", "bank", "--person", "owner"]).await.ok();
    assert!(provider.state.lock().grants[1].has_ended);
    assert_eq!(provider.mock.calls().len(), 3);
}

#[tokio::test]
async fn a_person_connects_and_disconnects_in_chromium() {
    let provider = Provider::start().await;
    let gate = signed_in(&provider, Gate::new().config("mcp.bank.oauth.account = 'person'")).await;
    let account = Account::add(&gate, "owner", &["approver"], &["approvers"]).await;
    let mut browser = Browser::signed_in(&gate, &account).await;
    browser.click("Connections").await;
    browser.check("connections-none").await;
    browser.fill("Agents that may use it", "coder").await;
    browser.click("Connect bank").await;
    browser.check("connections-consent").await;
    let link = browser
        .run("return await page.getByText('Continue to login.test').getAttribute('href')")
        .await;
    browser.goto(&provider.consent(link.as_str().unwrap(), "owners-account").await).await;
    browser.wait_for("bank is connected.").await;
    let rpc = working_for(&gate, "coder", "owner").await;
    text(&rpc.call("bank__read", json!({})).await);

    provider.state.lock().required = Some("write");
    refusal(&rpc.call("bank__write", json!({})).await, "not_connected");
    browser.goto("/connections").await;
    browser.wait_for("it asked for more: write").await;
    browser.check("connections-connected").await;
    browser.click("Disconnect bank").await;
    browser.wait_for("bank is disconnected.").await;
    assert!(provider.state.lock().grants[1].has_ended);
    assert_reason(&rpc.call("bank__read", json!({})).await, "not_connected", "has not connected");

    let url = format!("http://{}/connections/client.json", gate.console());
    let document: serde_json::Value =
        client(&[]).build().unwrap().get(&url).send().await.unwrap().json().await.unwrap();
    assert_eq!(document["client_id"], url);
}

#[tokio::test]
async fn a_secret_needs_the_issuer_that_it_is_for() {
    let provider = Provider::start().await;
    let client = "mcp.bank.oauth = { client_id = 'a', client_secret = '${SECRET}' }";
    let setup = provider.behind(Gate::new()).env("SECRET", "the-clients-secret").config(client);
    assert!(setup.cli(&["tools", "login", "bank"]).await.failed().contains("needs `issuer`"));
    let setup = setup.config(
        "mcp.bank.oauth = { issuer = 'https://elsewhere.test', grant = 'client_credentials' }",
    );
    assert!(
        setup
            .with_database()
            .await
            .cli(&["tools", "list"])
            .await
            .failed()
            .contains("elsewhere.test")
    );
    assert!(provider.login.seen().iter().all(|request| request.method == http::Method::GET));
}
