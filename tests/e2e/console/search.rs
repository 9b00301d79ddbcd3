//! Searching for calls in the console.

use serde_json::json;

use super::{Account, Browser, entry_ids, found, held, holding, link_for_key, sent, words};
use crate::audit::{assert_has, note, open};
use crate::harness::{Gate, Upstream};

#[tokio::test]
async fn conditions_combine_over_a_calls_hold_votes_and_reply() {
    let (api, crm) = (Upstream::plain("api.test").await, Upstream::plain("crm.test").await);
    let gate = holding(&api).upstream(&crm).start().await;
    let agent = gate.agent("coder").await;
    let refund = |order| agent.post(api.url("/refunds")).json(&json!({ "order": order }));
    let (released, rejected) = (held(refund("ORD-1")).await, held(refund("ORD-2")).await);
    held(refund("ORD-1")).await;
    sent(agent.get(crm.url("/orders/ORD-1"))).await;
    let voter = Account::add(&gate, "finance-lead", &["approver", "auditor"], &["approvers"]).await;
    super::remotely(&gate, &voter.token(&gate).await, &["approvals", "approve", &released])
        .await
        .ok();
    gate.cli(&["approvals", "reject", &rejected, "--reason", "A duplicate"]).await.ok();
    assert_eq!(sent(refund("ORD-1")).await, 200);
    gate.outcomes(2).await;

    let decisions = gate.records("decision").await;
    let [first, second, read] = [0, 1, 3].map(|at| decisions[at]["id"].as_str().unwrap());
    let second_of =
        decisions[0]["time"].as_str().unwrap().get(..19).unwrap().replace('T', "+") + "+UTC";
    let web = voter.session(&gate).await;
    for (query, expected) in [
        (format!("hold={released}"), vec![first]),
        (format!("text={}", rejected.to_uppercase()), vec![second]),
        (format!("hold={released}&text=ORD-2"), vec![]),
        ("text=ord-1".into(), vec![read, first]),
        ("text=ord-1&approver=Finance-Lead".into(), vec![first]),
        ("text=ord-1&approver=host".into(), vec![]),
        ("text=ord-1&host=crm.test".into(), vec![read]),
        ("text=duplicate&verdict=rejected&host=api.test".into(), vec![second]),
        // Only its reply has this.
        (
            format!(
                "text=ok+post&verdict=allow&approver=finance-lead&hold={released}&host=api.test"
            ),
            vec![first],
        ),
        ("verdict=ALLOW".into(), vec![read, first]),
        ("verdict=hold&tool=POST&rule=all".into(), vec![second, first]),
        ("verdict=deny".into(), vec![]),
        ("verdict=hold&tool=post".into(), vec![second, first]),
        ("verdict=rejected&approver=host".into(), vec![second]),
        ("verdict=rejected&approver=finance-lead".into(), vec![]),
        (
            format!("verdict=call&text=ord-1&host=api.test&since={second_of}&until={second_of}"),
            vec![first],
        ),
    ] {
        assert_eq!(found(&web, &format!("/audit?{query}")).await, expected, "{query}");
    }
    assert_has(&words(&web.page("/audit?verdict=allow").await), &["finance-lead approved"]);
    let backwards = web.get("/audit?since=2026-11-02&until=2026-10-01").await;
    assert_eq!(backwards.status(), 400);
    assert_has(&backwards.text().await.unwrap(), &["after its end", "2026-11-02"]);
    let votes = async |text| {
        gate.cli(&[
            "audit",
            "show",
            "--json",
            "--approver",
            "host",
            "--host",
            "api.test",
            "--text",
            text,
        ])
        .await
        .json()
    };
    assert_eq!([votes("ord-2").await.len(), votes("ord-1").await.len()], [1, 0]);

    gate.cli(&["audit", "erase", "--actor", "coder-1", "--yes"]).await.ok();
    assert!(found(&web, "/audit?text=ord-1").await.is_empty());
    assert_eq!(found(&web, &format!("/audit?text={released}")).await, [first]);
}

#[tokio::test]
async fn results_are_paged_both_ways() {
    let api = Upstream::plain("api.test").await;
    let gate = holding(&api).start().await;
    let agent = gate.agent("coder").await;
    for number in 0..120 {
        sent(agent.get(api.url(&format!("/marker/{number}")))).await;
    }
    gate.outcomes(120).await;
    let web = Account::add(&gate, "auditor", &["auditor"], &[]).await.session(&gate).await;
    let decisions = gate.records("decision").await;
    let newest_first = Vec::from_iter(decisions.iter().rev().map(|it| it["id"].as_str().unwrap()));
    // Each reply has the text too.
    assert_eq!(found(&web, "/audit?text=marker").await, newest_first);

    let page = async |mut path: String| loop {
        let html = web.page(&path).await;
        let Some(rest) = link_for_key(&html, 'g') else { break html };
        path = rest;
    };
    let mut html = page("/audit?actor=coder-1".into()).await;
    for (key, shown) in
        [('n', 50..100), ('n', 100..120), ('p', 50..100), ('p', 0..50), ('n', 50..100)]
    {
        html = page(link_for_key(&html, key).unwrap()).await;
        assert_eq!(entry_ids(&html), newest_first[shown.clone()]);
        let has = |key| link_for_key(&html, key).is_some();
        assert_eq!([has('p'), has('n')], [shown.start > 0, shown.end < 120]);
    }
}

#[tokio::test]
async fn a_long_search_shows_its_progress_stops_and_goes_on() {
    let setup = Gate::new().with_database().await;
    let (_, log) = open(&setup).await;
    log.append(note("early", "a needle")).await.unwrap();
    let hay = "Ünïcode hay. ".repeat(500);
    for _ in 0..3000 {
        log.enqueue(note("busy", &hay));
    }
    log.flush().await.unwrap();
    log.append(note("late", "another needle")).await.unwrap();
    log.seal().await.unwrap();
    let mut gate = setup.start().await;
    // There are no calls to replay, and verifying the hay would only take time.
    gate.expect_damage();
    let auditor = Account::add(&gate, "auditor", &["auditor"], &[]).await;
    let mut browser = Browser::signed_in(&gate, &auditor).await;
    let stall = "await page.route(/reached=/, route => route.request().isNavigationRequest() && route.continue())";
    browser.run(stall).await;
    browser.goto("/audit?text=needle").await;
    browser.wait_for("Searched as far as").await;
    browser.press("s").await;
    browser.wait_for("Stopped as far as").await;
    browser.check("search-stopped").await;

    browser.run("await page.unrouteAll({ behavior: 'ignoreErrors' })").await;
    browser.press("g").await;
    browser.wait_for("pins: a needle").await;
    browser.run("await page.locator('progress').waitFor({ state: 'detached' })").await;
    browser.press("j j Enter").await;
    browser.wait_for("Its records' own fields").await;
    browser.run("await page.goBack()").await;
    let text = browser.text().await;
    assert!(
        text.contains("pins: a needle")
            && text.contains("another needle")
            && !text.contains("as far as"),
        "{text}"
    );
}
