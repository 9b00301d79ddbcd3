//! The JSON API against its OpenAPI file, and the terminal as its client.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Account, QUORUM_OF_TWO, held};
use crate::approvals::{STRANGERS, mailing, shown};
use crate::harness::{Gate, HOLD_IRREVERSIBLE, Ran, Upstream, client, run, tools};

pub fn openapi() -> Value {
    serde_json::from_slice(&std::fs::read(tools::source("docs/openapi.json")).unwrap()).unwrap()
}

/// Checks a value against a schema of the OpenAPI file, which must name each of its members.
#[track_caller]
pub fn assert_fits(value: &Value, schema: &Value) {
    let components = &openapi()["components"];
    let whole =
        json!({ "allOf": [schema], "unevaluatedProperties": false, "components": components });
    if let Err(error) = jsonschema::draft202012::validate(&whole, value) {
        panic!("{error}: {value}");
    }
}

pub async fn remotely(gate: &Gate, token: &str, args: &[&str]) -> Ran {
    let mut command = tools::clean(env!("CARGO_BIN_EXE_tollhouse"));
    command.env("TOLLHOUSE_CONSOLE", format!("http://{}", gate.console()));
    run(command.env("TOLLHOUSE_API_TOKEN", token).args(args)).await
}

#[tokio::test]
async fn every_operation_answers_as_the_openapi_file_says() {
    let api = Upstream::tls("api.test").await;
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).policy(HOLD_IRREVERSIBLE).upstream(&api).start().await;
    let agent = gate.agent("coder").await;
    let send = async |to| held(agent.post(mail.url("/send")).json(&json!({ "to": to }))).await;
    let sent = send("a@other.test").await;
    gate.cli(&[
        "approvals",
        "approve",
        &sent,
        "--run",
        "--for",
        "1h",
        "--calls",
        "5",
        "--note",
        "Yes.",
    ])
    .await
    .ok();
    let grant = shown(&gate, &sent).await["grant"]["id"].as_str().unwrap().to_owned();
    let (one, two) =
        (held(agent.delete(api.url("/1"))).await, held(agent.delete(api.url("/2"))).await);
    let offering = send("b@other.test").await;
    let pending = gate.pending().await;
    let account =
        Account::add(&gate, "admin", &["approver", "auditor", "admin"], &["approvers"]).await;
    let (token, spec) = (account.token(&gate).await, openapi());
    let client = client(&[]).build().unwrap();
    let scope = json!({ "scope": "agent", "name": "coder" });

    let mut covered = BTreeSet::new();
    for (path, id, body, status) in [
        ("/me", "", None, 200),
        ("/holds", "", None, 200),
        ("/holds/{id}", &one, None, 200),
        ("/holds/{id}", &sent, None, 200),
        ("/holds/{id}", &offering, None, 200),
        ("/holds/{id}", "h-0", None, 404),
        ("/holds/{id}/reply", &sent, None, 200),
        ("/holds/{id}/reply", &one, None, 404),
        ("/unsent", "", None, 200),
        ("/grants", "", None, 200),
        ("/agents", "", None, 200),
        ("/agents/{name}", "coder", None, 200),
        ("/agents/{name}", "nobody", None, 404),
        ("/runs", "", None, 200),
        ("/runs/{actor}", "coder-1", None, 200),
        ("/runs/{actor}", "nobody", None, 404),
        ("/runs/{actor}/version", "coder-1", None, 200),
        ("/grants/{id}/revoke", &grant, Some(json!({})), 200),
        ("/grants/{id}/revoke", "g-0", Some(json!({})), 404),
        ("/holds/{id}/approve", &one, Some(json!({})), 422),
        ("/holds/{id}/approve", &one, Some(json!({ "digest": pending[1]["digest"] })), 409),
        ("/holds/{id}/approve", &one, Some(json!({ "digest": pending[0]["digest"] })), 200),
        ("/holds/{id}/reject", &two, Some(json!({ "digest": pending[1]["digest"] })), 200),
        ("/freeze", "", Some(json!({ "scope": "actor", "name": " " })), 400),
        ("/freeze", "", Some(scope.clone()), 200),
        ("/freezes", "", None, 200),
        ("/thaw", "", Some(scope.clone()), 200),
        ("/thaw", "", Some(scope), 404),
    ] {
        let url = format!(
            "http://{}/api/v1{}",
            gate.console(),
            path.split('/')
                .map(|it| if it.starts_with('{') { id } else { it })
                .collect::<Vec<_>>()
                .join("/")
        );
        let (method, request) = match &body {
            Some(body) => ("post", client.post(url).json(body)),
            None => ("get", client.get(url)),
        };
        let response = request.bearer_auth(&token).send().await.unwrap();
        assert_eq!(response.status(), status, "{path}");
        let kind = response.headers()["content-type"].to_str().unwrap().to_owned();
        let described = match status {
            200 => &spec["paths"][path][method]["responses"]["200"],
            _ => &spec["components"]["responses"]["Problem"],
        };
        assert_fits(&response.json().await.unwrap(), &described["content"][kind]["schema"]);
        covered.insert(path);
    }
    assert_eq!(covered, spec["paths"].as_object().unwrap().keys().map(String::as_str).collect());
}

#[tokio::test]
async fn the_terminal_acts_as_the_owner_of_its_token() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().policy(QUORUM_OF_TWO).config("limits.holds_per_actor = 60");
    let gate = setup.upstream(&api).start().await;
    let agent = gate.agent("support").await;
    let refund = |n| agent.post(api.url(&format!("/refunds/{n}")));
    let mut holds = Vec::new();
    for n in 0..53 {
        holds.push(held(refund(n)).await);
    }
    let first = Account::add(&gate, "first-approver", &["approver"], &["finance"]).await;
    let second = Account::add(&gate, "second-approver", &["approver", "admin"], &["finance"]).await;
    let (one, two) = (first.token(&gate).await, second.token(&gate).await);

    let listed = remotely(&gate, &one, &["approvals", "list", "--json"]).await.json();
    assert_eq!((listed.len(), &listed), (53, &gate.pending().await));
    let show = ["approvals", "show", &holds[0]];
    assert_eq!(remotely(&gate, &one, &show).await.ok(), gate.cli(&show).await.ok());
    let approve = ["approvals", "approve", &holds[0]];
    assert!(gate.cli(&approve).await.failed().contains("a member of finance"));
    assert!(remotely(&gate, &one, &approve).await.ok().contains("still pending, with 1 of 2"));
    assert!(remotely(&gate, &one, &approve).await.failed().contains("already approved"));
    api.assert_untouched();
    assert!(remotely(&gate, &two, &approve).await.ok().contains("is approved"));
    assert_eq!(refund(0).send().await.unwrap().status(), 200);

    assert!(remotely(&gate, &one, &["freeze", "--all"]).await.ok().contains("voided: 52"));
    assert_eq!(gate.cli(&["freezes", "--json"]).await.json()[0]["by"], "first-approver");
    assert!(remotely(&gate, &one, &["thaw", "--all"]).await.failed().contains("admin role"));
    remotely(&gate, &two, &["thaw", "--all"]).await.ok();

    for (id, is_unseen) in [("support", true), ("support-1", false)] {
        assert_eq!(gate.cli(&["freeze", id]).await.ok().contains("use --agent"), is_unseen);
    }

    for (name, is_unseen) in [("Support", true), ("support", false)] {
        let said = gate.cli(&["freeze", "--agent", name]).await.ok();
        assert_eq!(said.contains("No call is known"), is_unseen, "{said}");
    }

    let web = first.session(&gate).await;
    let page = web.page("/account").await;
    let revoke = regex::Regex::new(r"/account/tokens/\w+/revoke").unwrap().find(&page).unwrap();
    web.post(revoke.as_str(), &[]).await;
    gate.cli(&["users", "disable", "second-approver"]).await.ok();
    let session = web.cookie.split_once('=').unwrap().1;
    for dead in [&one, &two, session, &gate.token("support", "support-1").await] {
        assert!(remotely(&gate, dead, &["approvals", "list"]).await.failed().contains("401"));
    }
    let in_clear = ["approvals", "list", "--console", "http://console.test"];
    assert!(gate.cli(&in_clear).await.failed().contains("in clear"));
}

#[tokio::test]
async fn a_vote_lapses_with_its_voters_standing() {
    let api = Upstream::tls("api.test").await;
    let gate = Gate::new().policy(QUORUM_OF_TWO).upstream(&api).start().await;
    let agent = gate.agent("support").await;
    let refund = || agent.post(api.url("/refunds"));
    let hold = held(refund()).await;
    let approve = async |name: &str| {
        let account = Account::add(&gate, name, &["approver"], &["finance"]).await;
        let token = account.token(&gate).await;
        remotely(&gate, &token, &["approvals", "approve", &hold]).await.ok()
    };

    approve("first-approver").await;
    gate.cli(&["users", "disable", "first-approver"]).await.ok();
    assert_eq!(gate.pending().await[0]["needs"][0]["approvers"], json!([]));
    assert!(approve("second-approver").await.contains("still pending, with 1 of 2"));
    assert!(approve("third-approver").await.contains("is approved"));
    gate.cli(&["users", "set", "third-approver", "--group", "support"]).await.ok();
    assert_eq!(held(refund()).await, hold);
    api.assert_untouched();
    assert!(approve("fourth-approver").await.contains("is approved"));
    assert_eq!(refund().send().await.unwrap().status(), 200);
}
