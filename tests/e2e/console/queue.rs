//! The queue, votes and the kill switch, in Chromium.

use axum::Router;
use axum::body::Body;
use futures::{StreamExt, stream};
use serde_json::json;

use super::{Account, Browser, QUORUM_OF_TWO, admin_actions, first_link, held, holding, sent};
use crate::harness::{Gate, Upstream, problem, server_tls};

#[tokio::test]
async fn from_the_first_link_to_an_approved_call_by_keyboard_alone() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let mut browser = Browser::start(&gate);
    browser.goto(&first_link(&gate)).await;
    browser.check("welcome").await;
    browser.run("await page.locator('input:focus').waitFor()").await;
    browser.press("Enter").await;
    browser.wait_for("0 pending, live").await;
    browser.check("queue-empty").await;

    browser.run("await page.evaluate('window.isSamePage = true')").await;
    let agent = gate.agent("coder").await;
    let pay = || agent.post(api.url("/pay")).json(&json!({ "amount": 140 }));
    held(pay()).await;
    browser.wait_for("POST https://api.test/pay").await;
    assert_eq!(browser.run("return page.evaluate('window.isSamePage')").await, true);

    browser.press("j Enter").await;
    browser.wait_for("Nothing has been sent.").await;
    let seen = browser.text().await;
    for fact in ["https://api.test/pay", "amount", "140", "coder-1", "This cannot be undone."] {
        assert!(seen.contains(fact), "{fact} is not in {seen}");
    }
    browser.press("a Enter").await;
    browser.wait_for("Approved by admin").await;
    api.assert_untouched();
    assert_eq!(sent(pay()).await, 200);
    assert_eq!(api.seen().len(), 1);
    browser.wait_for("It was approved and ran once.").await;

    let again = held(pay()).await;
    browser.goto(&format!("/holds/{again}")).await;
    browser.wait_for("An identical call already ran").await;
    browser.goto(&first_link(&gate)).await;
    browser.wait_for("This link has been used").await;
}

/// The row above goes while the second is pressed. Both scripts know its place as `x` and `y`.
async fn a_slow_click_lands(press: &str, release: &str) {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let account = Account::add(&gate, "approver", &["approver"], &["approvers"]).await;
    let agent = gate.agent("coder").await;
    let mut holds = Vec::new();
    for path in ["/1", "/2", "/3"] {
        holds.push(held(agent.delete(api.url(path))).await);
    }
    let mut browser = Browser::signed_in(&gate, &account).await;

    // The update is kept back until the press has begun.
    let keep_back = "globalThis.kept = [];
        await page.route(/version=/, (route) => kept.push(route));
        while (kept.length === 0) await page.waitForTimeout(50);";
    browser.run(keep_back).await;
    gate.approve(&holds[0]).await;
    let slow_click = format!(
        "const box = await page.locator('#{} [data-open]').boundingBox();
         const [x, y] = [box.x + 10, box.y + 10];
         const devtools = await page.context().newCDPSession(page);
         const touch = (type, touchPoints) => devtools.send('Input.dispatchTouchEvent', {{ type, touchPoints }});
         {press};
         await kept.at(-1).continue();
         await page.waitForTimeout(300);
         {release};",
        holds[1]
    );
    browser.run(&slow_click).await;
    browser.wait_for("Nothing has been sent.").await;
    assert!(browser.run("return page.url()").await.as_str().unwrap().contains(&holds[1]));
    api.assert_untouched();
}

#[tokio::test]
async fn a_live_update_between_press_and_release_loses_no_click() {
    a_slow_click_lands(
        "await page.mouse.move(x, y); await page.mouse.down()",
        "await page.mouse.up()",
    )
    .await;
}

#[tokio::test]
async fn a_live_update_under_a_finger_opens_no_other_hold() {
    a_slow_click_lands("await touch('touchStart', [{ x, y }])", "await touch('touchEnd', [])")
        .await;
}

/// Sends the approval form, whether or not the page offers it.
async fn force_approval(browser: &mut Browser, gate: &Gate, hold: &str) {
    let digest = &gate.pending().await[0]["digest"];
    let form = format!(
        "<form method=post action=/holds/{hold}/approve><button name=digest value={digest}>Force"
    );
    browser
        .run(&format!("await page.evaluate(f => document.body.innerHTML = f, {})", json!(form)))
        .await;
    browser.click("Force").await;
}

#[tokio::test]
async fn a_quorum_takes_two_distinct_members_who_are_not_the_asker() {
    let api = Upstream::tls("api.test").await;
    let gate = Gate::new().policy(QUORUM_OF_TWO).upstream(&api).start().await;
    let member = async |name| Account::add(&gate, name, &["approver"], &["finance"]).await;
    let (first, second, asker) =
        tokio::join!(member("first-approver"), member("second-approver"), member("asker"));
    let outsider = Account::add(&gate, "outsider", &["approver"], &["approvers"]).await;
    let token = gate.token_with(&["--agent", "support", "--for", "Asker"]).await;
    let agent = gate.proxied(&token).build().unwrap();
    let refund = || agent.post(api.url("/refunds")).json(&json!({ "amount": 900 }));
    let hold = held(refund()).await;
    let page = format!("/holds/{hold}");

    let mut browser = Browser::signed_in(&gate, &first).await;
    browser.goto(&page).await;
    browser.click("Approve").await;
    browser.wait_for("1 of 2").await;
    force_approval(&mut browser, &gate, &hold).await;
    browser.wait_for("You have already approved this hold").await;

    browser.sign_in(&outsider).await;
    browser.wait_for("Waiting for groups that you are not in: 1").await;
    force_approval(&mut browser, &gate, &hold).await;
    browser.wait_for("needs a member of finance").await;

    browser.sign_in(&asker).await;
    browser.wait_for("Acts for you").await;
    force_approval(&mut browser, &gate, &hold).await;
    browser.wait_for("acts on your behalf").await;
    assert_eq!(held(refund()).await, hold);
    api.assert_untouched();

    browser.sign_in(&second).await;
    browser.goto(&page).await;
    browser.click("Approve").await;
    browser.wait_for("2 of 2").await;
    assert_eq!(refund().send().await.unwrap().status(), 200);
    let votes = gate.records("vote").await;
    let voters: Vec<_> = votes.iter().map(|vote| &vote["approver"]).collect();
    assert_eq!(voters, ["first-approver", "second-approver"]);
}

#[tokio::test]
async fn reasons_reach_the_agent_from_one_rejection_and_from_many() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let agent = gate.agent("coder").await;
    let delete = |n: u32| agent.delete(api.url(&format!("/orders/{n}")));
    let mut holds = Vec::new();
    for n in 0..4 {
        holds.push(held(delete(n)).await);
    }
    let account = Account::add(&gate, "approver", &["approver"], &["approvers"]).await;
    let mut browser = Browser::signed_in(&gate, &account).await;
    browser.goto(&format!("/holds/{}", holds[0])).await;
    browser.fill("Reason", "Archive it instead.").await;
    browser.click("Reject").await;
    browser.wait_for("Rejected by approver").await;
    browser.check("hold-rejected").await;

    browser.goto("/").await;
    browser.press("j x j j x").await;
    // Ticks outlast a live update.
    holds.push(held(delete(4)).await);
    browser.wait_for("/orders/4").await;
    browser.check("queue-selected").await;
    browser.press("r N o Enter").await;
    browser.wait_for("Rejected 2.").await;

    for (n, reason) in [(0, "Archive it instead."), (1, "No"), (3, "No")] {
        let told = problem(delete(n).send().await.unwrap(), 403).await;
        assert_eq!(told["reason"], reason, "{told}");
    }
    let pending: Vec<_> = gate.pending().await.iter().map(|hold| hold["id"].clone()).collect();
    assert_eq!(pending, [&*holds[2], &*holds[4]]);
    assert_eq!(gate.records("vote").await.len(), 3);
    let in_clear = "SELECT count(*) FROM holds WHERE reason IS NOT NULL";
    assert_eq!(gate.database().count(in_clear).await, 0);
    api.assert_untouched();
}

#[tokio::test]
async fn a_freeze_cuts_a_stream_and_voids_holds_until_it_is_thawed() {
    let endless = Router::new().fallback(async || {
        Body::from_stream(stream::iter([std::io::Result::Ok("first")]).chain(stream::pending()))
    });
    let api = Upstream::serve("api.test", Some(server_tls("api.test")), endless).await;
    let gate = holding(&api).start().await;
    let (agent, other) = (gate.agent("coder").await, gate.agent("writer").await);
    let hold = held(agent.delete(api.url("/x"))).await;
    let spared = held(other.delete(api.url("/x"))).await;
    let account = Account::add(&gate, "admin", &["approver", "admin"], &["approvers"]).await;
    let mut browser = Browser::signed_in(&gate, &account).await;
    browser.goto(&format!("/holds/{hold}")).await;
    browser.click("Freeze it…").await;

    let mut open = agent.get(api.url("/stream")).send().await.unwrap();
    assert_eq!(open.chunk().await.unwrap().unwrap(), "first");
    browser.click("Freeze").await;
    browser.wait_for("Holds voided: 1.").await;
    assert!(!open.chunk().await.unwrap_err().is_timeout());
    browser.check("freezes").await;
    let refused = problem(agent.get(api.url("/later")).send().await.unwrap(), 403).await;
    assert_eq!(refused["code"], "frozen");
    assert_eq!(api.seen().len(), 1);
    assert_eq!(gate.pending().await.iter().map(|h| &h["id"]).collect::<Vec<_>>(), [&*spared]);
    assert!(
        gate.cli(&["approvals", "show", &hold]).await.ok().contains("Voided. Nothing was sent.")
    );

    browser.goto("/").await;
    browser.wait_for("Actor coder-1 is frozen.").await;
    browser.click("See freezes").await;
    browser.click("Thaw actor coder-1").await;
    browser.wait_for("Nothing is frozen").await;
    assert_eq!(agent.get(api.url("/later")).send().await.unwrap().status(), 200);
    assert!(admin_actions(&gate).await.ends_with(&["freeze admin".into(), "thaw admin".into()]));
}
