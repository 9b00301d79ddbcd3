//! Single sign-on against `oidc-provider`.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::account::Session;
use super::{Account, Browser, QUORUM_OF_TWO, admin_actions, held};
use crate::harness::{Gate, Upstream, tools};

async fn sign_in(browser: &mut Browser, path: &str, login: &str) {
    browser.run("await page.goto('about:blank'); await page.context().clearCookies()").await;
    browser.goto(path).await;
    browser.click("Continue with single sign-on").await;
    let steps = format!(
        "await page.fill('[name=login]', '{login}'); await page.fill('[name=password]', 'any')"
    );
    browser.run(&steps).await;
    browser.click("Sign-in").await;
    browser.click("Continue").await;
}

#[tokio::test]
async fn the_provider_decides_who_gets_in_and_in_which_groups() {
    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().policy(QUORUM_OF_TWO).upstream(&api).env("SSO_SECRET", "a secret");
    let mut node = tools::node("browser");
    node.arg(tools::source("tests/e2e/console/provider.js"));
    node.arg(format!("http://{}/sso/callback", setup.console()));
    let mut provider = node.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut said = BufReader::new(provider.stdout.take().unwrap()).lines();
    let issuer = loop {
        let line = said.next_line().await.unwrap().expect("the provider has gone");
        if line.starts_with("http") {
            break line;
        }
    };
    let sso = format!(
        r#"[console.sso]
        issuer = "{issuer}"
        client_id = "tollhouse"
        client_secret = "${{SSO_SECRET}}"
        scopes = ["email", "groups"]
        roles.approver = ["staff"]
        roles.auditor = ["domain:partner.test"]
        groups.finance = ["payments"]"#
    );
    let gate = setup.config(&sso).start().await;
    let hold = held(gate.agent("support").await.post(api.url("/refunds"))).await;
    let own = gate.token_with(&["--agent", "helper", "--for", "member"]).await;
    let own = held(gate.proxied(&own).build().unwrap().post(api.url("/refunds"))).await;
    Account::add(&gate, "local@example.com", &["admin"], &[]).await;

    let mut browser = Browser::start(&gate);
    browser.goto("/").await;
    browser.check("sign-in-sso").await;
    sign_in(&mut browser, &format!("/holds/{hold}"), "member").await;
    browser.click("Approve").await;
    browser.wait_for("Approved by member@example.com").await;
    browser.goto(&format!("/holds/{own}")).await;
    browser.wait_for("acts on your behalf").await;
    browser.goto("/people").await;
    browser.wait_for("This needs the admin role.").await;

    for (login, told) in [
        ("visitor", "None of your groups gives you a role"),
        ("unverified", "Verify your e-mail address"),
        ("namesake", "Another account already has the name"),
    ] {
        sign_in(&mut browser, "/", login).await;
        browser.wait_for(told).await;
    }
    // The provider remembers the account that was refused, unless it is told to ask again.
    browser.click("Use another account").await;
    browser
        .run("await page.fill('[name=login]', 'guest'); await page.fill('[name=password]', 'any')")
        .await;
    browser.click("Sign-in").await;
    browser.click("Continue").await;
    browser.wait_for("jos~e9~#ext#@partner.test").await;
    let refusal = "single sign-on as visitor@example.com: None of your groups";
    assert!(gate.cli(&["audit", "show", "--json"]).await.ok().contains(refusal));

    let people = gate.cli(&["users", "list", "--json"]).await.json();
    let names: Vec<_> = people.iter().map(|person| &person["id"]).collect();
    assert_eq!(names, ["jos~e9~#ext#@partner.test", "local@example.com", "member@example.com"]);
    let actions = admin_actions(&gate).await;
    assert!(actions.contains(&"sign_in member@example.com".into()), "{actions:?}");
    assert_eq!(actions.iter().filter(|action| action.starts_with("sign_in_failed")).count(), 3);

    // An answer that belongs to another browser's attempt is refused.
    let mut web = Session::stranger(&gate);
    let mut states = Vec::new();
    for _tab in 0..2 {
        let started = web.get("/sso/start").await;
        let header = |name| started.headers()[name].to_str().unwrap();
        web.cookie += &format!("{}; ", header("set-cookie").split(';').next().unwrap());
        let link = url::Url::parse(header("location")).unwrap();
        states.extend(link.query_pairs().filter(|it| it.0 == "state").map(|it| it.1.into_owned()));
    }
    assert_eq!(web.get("/sso/callback?code=a&state=b").await.status(), 400);
    // Each tab's own attempt is known.
    for state in states {
        assert_eq!(web.get(&format!("/sso/callback?error=a&state={state}")).await.status(), 403);
    }
}
