//! A hold's page tells its true state, and offers what can be done, in Chromium.

use axum::Router;
use http::StatusCode;
use serde_json::json;

use super::{Account, Browser, held, holding};
use crate::approvals::{STRANGERS, mailing, shown};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, run, server_tls};

async fn on_page(gate: &Gate, groups: &[&str], hold: &str) -> Browser {
    let account = Account::add(gate, &groups.join("-"), &["approver"], groups).await;
    let mut browser = Browser::signed_in(gate, &account).await;
    browser.goto(&format!("/holds/{hold}")).await;
    browser
}

#[tokio::test]
async fn after_its_run_a_call_is_sent_from_a_phone_and_its_ending_shows() {
    let failing =
        Router::new().fallback((StatusCode::INTERNAL_SERVER_ERROR, "The ledger is locked."));
    let api = Upstream::serve("api.test", Some(server_tls("api.test")), failing).await;
    let mut gate = holding(&api).start().await;
    let rows = json!(Vec::from_iter(0..200)).to_string();
    run(&mut gate.command(&[
        "run",
        "--agent",
        "coder",
        "--",
        "curl",
        "-s",
        "https://api.test/rows",
        "--json",
        &rows,
    ]))
    .await
    .ok();
    let hold = gate.pending().await[0]["id"].as_str().unwrap().to_owned();
    let mut browser = on_page(&gate, &["approvers"], &hold).await;
    browser.check("hold-run-ended").await;
    browser.on_phone().await;
    assert_eq!(browser.run("return page.innerText('button.primary')").await, "Approve and run");
    browser.click("Approve and run").await;
    assert!(browser.depth_of("You approved it.").await < 740.0);
    browser.wait_for("The upstream answered 500.").await;
    assert_eq!(browser.run("return page.innerText('.standing')").await, "Sent, and failed");
    assert!(browser.depth("page.locator('.standing')").await < 740.0);
    assert_eq!(api.seen().len(), 1);
    browser.check("hold-failed").await;
    browser.click("Read the reply").await;
    browser.wait_for("The ledger is locked.").await;
    browser.check("reply").await;

    let waiting = held(gate.agent("coder").await.delete(api.url("/x"))).await;
    browser.goto(&format!("/holds/{waiting}")).await;
    browser.fill("Note for the agent", "Half a thou").await;
    gate.stop().await;
    browser.wait_for("Out of date: the gateway does not answer").await;
    gate.start_again().await;
    browser.run("await page.locator('#stale').waitFor({ state: 'hidden' })").await;
    assert_eq!(browser.run("return page.inputValue('#note')").await, "Half a thou");
}

#[tokio::test]
async fn counts_say_who_is_still_needed_and_a_rejection_stays_one() {
    let api = Upstream::tls("api.test").await;
    let rules = r#"
        @id("any") @approval("finance") forbid (principal, action, resource);
        @id("large") @approval("finance") @quorum("2") forbid (principal, action, resource);
        @id("risky") @approval("approvers") forbid (principal, action, resource);"#;
    let gate = Gate::new().policy(PERMIT_ALL).policy(rules).upstream(&api).start().await;
    let hold = held(gate.agent("coder").await.delete(api.url("/x"))).await;
    assert!(gate.cli(&["approvals", "list"]).await.ok().contains("0 of 3"));
    gate.approve(&hold).await;
    let mut browser = on_page(&gate, &["approvers"], &hold).await;
    let text = browser.text().await;
    for fact in [
        "0 of 2 from finance",
        "For any and large",
        "Still needed: 2 from finance.",
        "it waits for finance",
    ] {
        assert!(text.contains(fact), "{fact} is not in {text}");
    }
    assert_eq!(browser.run("return page.locator('#approve, #run').count()").await, 0);
    browser.press("r N o Enter").await;
    browser.wait_for("You rejected it.").await;
    gate.database().execute("UPDATE holds SET expires = 1").await;
    eventually("its expiry", async || {
        (shown(&gate, &hold).await["state"] == "expired").then_some(())
    })
    .await;
    browser.run("await page.reload()").await;
    assert_eq!(browser.run("return page.innerText('#verdict h2')").await, "Rejected");
    api.assert_untouched();
}

#[tokio::test]
async fn a_grant_is_given_and_revoked_by_keyboard_alone() {
    let mail = Upstream::tls("mail.test").await;
    let gate = mailing(&mail, STRANGERS).start().await;
    let agent = gate.agent("mailer").await;
    let send =
        |n: u32| agent.post(mail.url("/send")).json(&json!({ "to": "a@other.test", "text": n }));
    let mut browser = on_page(&gate, &["approvers"], &held(send(0)).await).await;
    browser.press("g").await;
    browser.wait_for("Calls of POST https://mail.test/send by mailer-1 that go or link only to a@other.test and, beside those, to your own destinations, while that actor has no label.").await;
    browser.check("hold-grant").await;
    browser.press("Tab Tab 3 Enter Enter").await;
    browser.wait_for("has let 0 of 3 like calls through").await;
    assert_eq!(send(1).send().await.unwrap().status(), 200);
    browser.goto("/grants").await;
    browser.wait_for("1 of 3 calls used").await;
    browser.check("grants").await;
    browser.run("do await page.keyboard.press('Tab'); while (!(await page.locator('button:focus').count()))").await;
    browser.press("Enter").await;
    browser.wait_for("No grant is in force").await;
    held(send(2)).await;
    assert_eq!(mail.seen().len(), 1);
}
