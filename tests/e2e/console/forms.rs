//! The queue keeps its filter, and each form does one action and keeps what was typed.

use serde_json::json;

use super::account::PASSWORD;
use super::{Account, Browser, admin_actions, first_link, held, holding};
use crate::harness::{Gate, Upstream};

/// Sends a button's form, and again once the first has reached the server, as a double click does.
async fn double_click(browser: &mut Browser, name: &str) {
    let button = format!("page.getByRole('button', {{ name: {}, exact: true }})", json!(name));
    let script = format!(
        "const button = {button};
         const sent = page.waitForRequest((request) => request.method() === 'POST');
         await button.evaluate((button) => {{
             const body = new URLSearchParams(new FormData(button.form, button));
             fetch(button.form.action, {{ method: 'POST', body, redirect: 'manual' }});
         }});
         await sent;
         await Promise.all([page.waitForEvent('load'), button.click()]);"
    );
    browser.run(&script).await;
}

#[tokio::test]
async fn all_means_all_that_match_and_the_filter_stays() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).config("limits.holds_per_actor = 100").start().await;
    let account = Account::add(&gate, "approver", &["approver"], &["approvers"]).await;
    let mut browser = Browser::signed_in(&gate, &account).await;
    let (noisy, other) = (gate.agent("noisy").await, gate.agent("other").await);
    let mut others = Vec::new();
    for n in 0..70 {
        held(noisy.delete(api.url(&format!("/{n}")))).await;
        if n < 3 {
            others.push(held(other.delete(api.url(&format!("/other/{n}")))).await);
        }
    }
    // The page was open before any hold, and its lists have filled since.
    browser.wait_for("73 pending").await;
    browser.press("/ n Tab Tab Tab Enter").await;
    browser.wait_for("Select all 70 that match").await;
    browser.press("j Enter").await;
    browser.wait_for("Nothing has been sent.").await;
    browser.press("q").await;
    browser.wait_for("70 pending").await;
    browser.press("a").await;
    browser.wait_for("Reject 70 selected").await;
    let late = held(noisy.delete(api.url("/late"))).await;
    browser.wait_for("71 pending").await;
    browser.check("queue-all").await;
    browser.press("r Enter").await;
    browser.wait_for("Rejected 70.").await;
    let pending = async || {
        Vec::from_iter(
            gate.pending().await.iter().map(|hold| hold["id"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(pending().await, [&others[..], &[late]].concat());
    browser.press("a r Enter").await;
    browser.wait_for("Nothing matches").await;
    assert_eq!(pending().await, others);

    browser.goto("/").await;
    browser.press("j j").await;
    gate.approve(&others[1]).await;
    browser.wait_for("2 pending").await;
    assert_eq!(
        browser.run("return page.innerText(':focus')").await,
        "DELETE https://api.test/other/2"
    );
    api.assert_untouched();
}

#[tokio::test]
async fn a_double_click_is_one_action_with_its_true_result_and_a_reload_repeats_nothing() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let browser = &mut Browser::start(&gate);
    browser.goto(&first_link(&gate)).await;
    browser.fill("Password", PASSWORD).await;
    double_click(browser, "Open the queue").await;
    browser.wait_for("Waiting for a decision").await;

    let agent = gate.agent("coder").await;
    let mut holds = Vec::new();
    for n in 0..4 {
        holds.push(format!("/holds/{}", held(agent.delete(api.url(&format!("/{n}")))).await));
    }
    // A live update after the first click would take the button away before the second.
    browser.run(r"await page.route(/\/version$|\/queue\/rows/, () => {})").await;
    let actions = async || admin_actions(&gate).await.len() + gate.records("vote").await.len();
    let change_password =
        [("Current password", PASSWORD), ("New password", "another long password")];
    for (path, typed, button, result) in [
        (&*holds[0], &[][..], "Approve and run", "You approved it."),
        (&holds[1], &[], "Reject", "You rejected it."),
        ("/", &[], "Reject 1 selected", "Rejected 1."),
        ("/freezes", &[("Its exact id", "coder-1")], "Freeze", "Holds voided: 1."),
        ("/freezes", &[], "Thaw actor coder-1", "Thawed."),
        (
            "/people",
            &[("Name or e-mail", "colleague")],
            "Add, and show their link",
            "It is not shown again.",
        ),
        ("/people/colleague", &[], "Make a link", "It is not shown again."),
        ("/account", &[("What it is for", "laptop")], "Make a token", "It is not shown again."),
        ("/account", &change_password, "Set the password", "Your password is set"),
    ] {
        browser.goto(path).await;
        for (label, text) in typed {
            browser.fill(label, text).await;
        }
        if path == "/" {
            browser.press("j x").await;
        }
        let before = actions().await;
        double_click(browser, button).await;
        browser.wait_for(result).await;
        browser.run("await page.reload()").await;
        assert!(!browser.text().await.contains(result), "{result} outlasts a reload");
        let done = actions().await - before;
        // A vote with an order to run is two records, and so is a password with its new session.
        assert_eq!(
            done,
            1 + usize::from(["Approve and run", "Set the password"].contains(&button)),
            "{button}: {:?}",
            admin_actions(&gate).await
        );
    }
    assert_eq!(api.seen().len(), 1);
}

#[tokio::test]
async fn a_form_sent_to_two_replicas_makes_one_token_that_the_store_cannot_read() {
    let gate = Gate::new().start().await;
    let replica = gate.replica().start().await;
    let account = Account::add(&gate, "admin", &["admin"], &[]).await;
    let (here, there) = (account.session(&gate).await, account.session(&replica).await);
    let form = [("once", "the same random field"), ("label", "laptop")];
    let (one, other) =
        tokio::join!(here.post("/account/tokens", &form), there.post("/account/tokens", &form));
    let (one, other) = (one.text().await.unwrap(), other.text().await.unwrap());
    assert!(one.contains("thp_") && one == other);
    assert_eq!(here.page("/account").await.matches("Revoke laptop").count(), 1);
    let position = if gate.database().is_postgres() {
        "position('thp_'::bytea IN answer)"
    } else {
        "instr(answer, CAST('thp_' AS BLOB))"
    };
    let sealed = format!("SELECT count(*) FROM sent_forms WHERE {position} = 0");
    assert_eq!(gate.database().count(&sealed).await, 1);
    gate.database().execute("UPDATE sent_forms SET sent = sent - 3600000").await;
    assert_eq!(here.post("/account/tokens", &form).await.status(), 409);
}

#[tokio::test]
async fn a_refused_form_comes_back_with_its_message_and_what_was_typed() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let account = Account::add(&gate, "admin", &["approver", "admin"], &["approvers"]).await;
    let browser = &mut Browser::signed_in(&gate, &account).await;
    let hold = format!("/holds/{}", held(gate.agent("coder").await.delete(api.url("/x"))).await);
    let long = "é".repeat(3000);
    for (path, typed, button) in [
        (
            "/people",
            &[
                ("Name or e-mail", "a bad name"),
                ("with commas between", "finance, legal"),
                ("Aliases", "a@corp.test"),
            ][..],
            "Add, and show their link",
        ),
        ("/freezes", &[("Its exact id", "coder\u{200b}")], "Freeze"),
        (&hold, &[("Note for the agent", &long)], "Approve"),
    ] {
        browser.goto(path).await;
        browser.run("await page.$$eval('[maxlength]', (all) => all.forEach((box) => box.removeAttribute('maxlength')))").await;
        for (label, text) in typed {
            browser.fill(label, text).await;
        }
        browser.click(button).await;
        browser.run("await page.locator('#notice[role=alert]').waitFor()").await;
        for (label, text) in typed {
            assert_eq!(
                browser
                    .run(&format!("return page.getByLabel({}).first().inputValue()", json!(label)))
                    .await,
                *text
            );
        }
    }
    browser.goto("/account").await;
    browser.fill("Current password", "not the right password").await;
    browser.fill("New password", "another long password").await;
    browser.click("Set the password").await;
    browser.run("await page.locator('#notice[role=alert]').waitFor(); await page.getByLabel('New password').waitFor()").await;
    browser.check("form-refused").await;
}
