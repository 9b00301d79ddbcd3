//! What an agent writes stays text in the console, the terminal and Slack.

use serde_json::{Value, json};

use super::{Account, Browser, held, holding};
use crate::approvals::evidence;
use crate::harness::{Upstream, eventually};

/// Tokens cannot carry hidden characters, so names get only this.
const MARKUP: &str = r#""'><img src=x onerror=alert(1)></pre><!channel>*b*<https://a.test|b>&lt;"#;
const HIDDEN: &str = "\u{1b}[2J\u{9b}\u{202e}\u{200b}\u{e0041}\r\0p\u{430}y";
const SPELT: [&str; 7] = ["U+001B", "U+009B", "U+202E", "U+200B", "U+E0041", "U+0000", "U+0430"];

const SUMMARY: &str = r#"
[[effect]]
host = "api.test"
method = "POST"
path = "/send"
is = "irreversible"
summary = "Send {args.short} and {args.markup}"
"#;

#[track_caller]
fn assert_harmless(shown: &str) {
    let raw = shown.chars().find(|c| tollhouse::base::text::is_hidden(*c) && !"\n\t".contains(*c));
    assert_eq!(raw, None, "{shown}");
}

#[track_caller]
fn assert_spelt_out(shown: &str) {
    assert_harmless(shown);
    SPELT.iter().for_each(|code| assert!(shown.contains(code), "{code} is not in {shown}"));
}

#[tokio::test]
async fn markup_escapes_and_direction_marks_show_as_text_everywhere() {
    let (api, slack) = (Upstream::tls("api.test").await, Upstream::tls("slack.test").await);
    let notify = "approval.notify.chat = { url = 'https://slack.test/hook', format = 'slack' }";
    let gate = holding(&api).upstream(&slack).config(SUMMARY).config(notify).start().await;
    let name = MARKUP.replace(':', "");
    let token = gate.token_with(&["--agent", &name, "--actor", &name, "--for", &name]).await;
    let both = format!("{MARKUP}{HIDDEN}");
    let body = json!({
        "short": HIDDEN, "markup": MARKUP, "to": both, "text": both, &both: [both],
        "oldText": "a", "newText": both,
    });
    let header = http::HeaderValue::from_bytes(format!("{MARKUP}\u{202e}").as_bytes()).unwrap();
    let request = gate.proxied(&token).build().unwrap().post(api.url("/send"));
    let hold = held(request.query(&[(&both, &both)]).header("x-note", header).json(&body)).await;

    let account =
        Account::add(&gate, "admin", &["approver", "auditor", "admin"], &["approvers"]).await;
    let mut browser = Browser::signed_in(&gate, &account).await;
    let look = async |browser: &mut Browser, path: &str| {
        browser.goto(path).await;
        browser.run("await page.$$eval('details', all => all.forEach(d => d.open = true))").await;
        assert_eq!(browser.run("return page.locator('img, [onerror]').count()").await, 0);
        let text = browser.text().await;
        assert!(text.contains("<img src=x onerror=alert(1)></pre>"), "{text}");
        assert_harmless(&text);
        text
    };
    assert_spelt_out(&look(&mut browser, "/").await);
    evidence(&gate, &hold).await;
    let page = look(&mut browser, &format!("/holds/{hold}")).await;
    // The summary, the words around a link, a query's name and value, three arguments, a key, its
    // value, an edit and a header.
    assert_eq!(page.matches("U+202E").count(), 11, "{page}");
    assert!(page.contains("invisible or look-alike characters"));
    browser.check("hold-hostile").await;
    look(&mut browser, &format!("/holds/{hold}/raw")).await;

    assert_spelt_out(&gate.cli(&["approvals", "list"]).await.ok());
    assert_spelt_out(&gate.cli(&["approvals", "show", &hold]).await.ok());
    assert_harmless(&gate.cli(&["approvals", "show", &hold, "--json"]).await.ok());
    assert_spelt_out(&gate.cli(&["approvals", "reject", &hold]).await.ok());
    gate.cli(&["freeze", &name]).await.ok();
    look(&mut browser, "/freezes").await;
    let id = percent_encoding::utf8_percent_encode(&name, percent_encoding::NON_ALPHANUMERIC);
    for path in ["/overview", "/agents", &format!("/agents/{id}"), "/runs", "/audit"] {
        look(&mut browser, path).await;
    }
    assert_spelt_out(&look(&mut browser, &format!("/audit/actors/{id}")).await);

    for args in
        [&["runs"][..], &["agents", &name], &["runs", &name, "--full"], &["runs", &name, "--json"]]
    {
        assert_harmless(&gate.cli(args).await.ok());
    }

    let message: Value = eventually("a Slack message", async || {
        serde_json::from_slice(&slack.seen().first()?.body).ok()
    })
    .await;
    assert_eq!(message["text"], format!("A call needs approval: {hold}"));
    let link = format!("<http://{}/holds/{hold}|Open {hold}>", gate.console());
    let [heading, summary, facts] = &message["blocks"].as_array().unwrap()[..] else { panic!() };
    assert_eq!(heading["text"]["text"], format!("*A call needs approval*  {link}"));
    assert_spelt_out(summary["text"]["text"].as_str().unwrap());
    for part in [&summary["text"], &facts["elements"][0]] {
        let text = part["text"].as_str().unwrap();
        assert_eq!(part["type"], "plain_text");
        assert!(text.contains("&lt;!channel&gt;") && !text.contains(['<', '>']), "{text}");
    }
    api.assert_untouched();
}
