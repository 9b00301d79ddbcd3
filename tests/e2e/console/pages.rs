//! Every page, with the holds of a working day on it.

use std::io::Write;

use serde_json::json;

use super::{Account, Browser, held, holding};
use crate::harness::{Gate, PERMIT_ALL, Upstream, eventually, problem};

const RULES: &str = r#"
@id("known-hosts") permit (principal, action, resource in Domain::"example.com");

@id("large-refund") @approval("finance") @quorum("2") @expire("2h")
@reason("Refunds over 100 need two people.")
forbid (principal, action == Action::"POST", resource == Host::"billing.example.com");

@id("outside-mail") @approval("approvers") @expire("30m") @reason("It goes to someone outside the company.")
forbid (principal, action == Action::"POST", resource == Host::"mail.example.com");

@id("protected-branch") @approval("approvers") @expire("8h") @reason("It changes the main branch.")
forbid (principal, action == Action::"POST", resource == Host::"git.example.com");

@id("production-change") @approval("approvers") @reason("This cannot be undone.")
forbid (principal, action in [Action::"PATCH", Action::"DELETE"], resource == Host::"ops.example.com");
"#;

const SUMMARIES: &str = r#"
[[effect]]
host = "billing.example.com"
method = "POST"
path = "/refunds"
is = "irreversible"
summary = "Refund {money args.amount args.currency}, order {args.order}"

[[effect]]
host = "mail.example.com"
method = "POST"
path = "/send"
is = "irreversible"
summary = "Send “{args.subject}” to {args.to}"

[[effect]]
host = "git.example.com"
method = "POST"
path = "/{owner}/{repo}/git-receive-pack"
is = "irreversible"
summary = "Push {git.refs} to {owner}/{repo}"

[[effect]]
host = "ops.example.com"
method = "PATCH"
path = "/files"
is = "irreversible"
summary = "Edit {args.path}"
"#;

async fn agent(gate: &Gate, agent: &str, actor: &str, person: &str) -> reqwest::Client {
    let token = gate.token_with(&["--agent", agent, "--actor", actor, "--for", person]).await;
    gate.proxied(&token).build().unwrap()
}

fn push() -> String {
    let (old, new) = ("3f2a9c1e".repeat(5), "b71d04e8".repeat(5));
    let commands = [
        format!("{old} {new} refs/heads/main\0report-status"),
        format!("{old} {} refs/heads/release", "0".repeat(40)),
    ];
    commands.map(|command| format!("{:04x}{command}", command.len() + 4)).concat() + "0000PACK"
}

/// Opens five holds, and makes some calls that pass and some that do not.
async fn working_day(gate: &Gate) -> [String; 5] {
    let support = agent(gate, "support", "ticket-4821", "support-lead").await;
    let coder = agent(gate, "coder", "run-7f3a", "release-manager").await;
    for page in ["orders/123", "customers/88", "policy/refunds"] {
        support.get(format!("https://docs.example.com/{page}")).send().await.unwrap();
    }
    for host in ["paste.test", "paste.test", "uploads.test"] {
        assert_eq!(support.get(format!("https://{host}/")).send().await.unwrap().status(), 403);
    }
    let refund =
        json!({ "amount": 14000, "currency": "usd", "order": "123", "note": "Arrived broken" });
    held(support.post("https://billing.example.com/refunds").json(&refund)).await;
    let mail = json!({
        "subject": "Your refund", "to": "billing@ex\u{430}mple.org", "bcc": ["archive@example.com"],
        "body": "Hello,\n\nWe have refunded order 123.\nIt takes up to five days.", "priority": 1,
    });
    held(support.post("https://mail.example.com/send").json(&mail)).await;
    let request = coder.post("https://git.example.com/shop/checkout/git-receive-pack").body(push());
    request.header("content-type", "application/x-git-receive-pack-request").send().await.unwrap();
    let edit = json!({
        "path": "deploy/checkout.yaml",
        "old_string": "spec:\n  replicas: 6\n  strategy: RollingUpdate\n",
        "new_string": "spec:\n  replicas: 2\n  strategy: RollingUpdate\n",
    });
    held(coder.patch("https://ops.example.com/files").json(&edit)).await;
    held(coder.delete("https://ops.example.com/databases/orders-2025?snapshot=false")).await;
    let pending = gate.pending().await;
    std::array::from_fn(|n| pending[n]["id"].as_str().unwrap().to_owned())
}

async fn shows(browser: &mut Browser, path: &str, name: &str, facts: &[&str]) {
    browser.goto(path).await;
    let text = browser.text().await;
    facts.iter().for_each(|fact| assert!(text.contains(fact), "{fact:?} is not in {text}"));
    browser.check(name).await;
}

#[tokio::test]
async fn every_page_shows_its_facts_and_is_accessible() {
    let docs = Upstream::tls("docs.example.com").await;
    let mut setup = Gate::new().policy(RULES).config(SUMMARIES).upstream(&docs);
    for host in ["billing", "mail", "git", "ops"] {
        setup = setup.host(&format!("{host}.example.com"), docs.address);
    }
    let gate = setup.start().await;
    let [refund, mail, push, edit, delete] = working_day(&gate).await;
    let colleague = Account::add(&gate, "finance-lead", &["approver"], &["finance"]).await;
    let digest = gate.pending().await[0]["digest"].as_str().unwrap().to_owned();
    let vote = format!("/holds/{refund}/approve");
    colleague.session(&gate).await.post(&vote, &[("digest", &digest)]).await;
    let roles = ["approver", "auditor", "admin"];
    let account = Account::add(&gate, "on-call", &roles, &["approvers", "finance"]).await;

    let b = &mut Browser::start(&gate);
    shows(b, "/", "sign-in", &["Sign in"]).await;
    b.sign_in(&account).await;
    shows(b, "/", "queue", &["Refund 140.00 USD, order 123", "support-lead", "1 of 2"]).await;
    let page = |hold| format!("/holds/{hold}");
    let facts = ["14000", "Approved by finance-lead", "docs.example.com", "paste.test"];
    shows(b, &page(&refund), "hold-refund", &facts).await;
    let facts = ["Recipients", "archive@example.com", "Message", "U+0430", "priority"];
    shows(b, &page(&mail), "hold-message", &facts).await;
    shows(
        b,
        &page(&push),
        "hold-push-damaged",
        &["delete refs/heads/release", "move refs/heads/main"],
    )
    .await;
    shows(b, &page(&edit), "hold-edit", &["deploy/checkout.yaml"]).await;
    let changed = b.run("return page.locator('del > span, ins > span').allInnerTexts()").await;
    assert_eq!(changed, json!(["  replicas: 6", "  replicas: 2"]));
    shows(b, &format!("/holds/{edit}/raw"), "raw", &["PATCH https://ops.example.com/files"]).await;

    gate.approve(&edit).await;
    gate.cli(&["approvals", "reject", &delete]).await.ok();
    let facts = ["3 allowed", "5 held", "3 denied", "45.5%", "50.0%", "paste.test", "large-refund"];
    shows(b, "/overview", "overview", &facts).await;
    shows(b, "/?rule=large-refund", "queue-filtered", &["1 pending"]).await;
    shows(b, "/people", "people", &["finance-lead, on-call"]).await;
    shows(b, "/people/finance-lead", "person", &["Disable"]).await;
    b.goto("/account").await;
    b.fill("What it is for", "laptop").await;
    b.click("Make a token").await;
    b.wait_for("It is not shown again.").await;
    b.check("token").await;
    shows(b, "/account", "account", &["laptop"]).await;
    shows(b, "/holds/h-0", "problem", &["There is no hold with this id."]).await;
}

#[tokio::test]
async fn a_compressed_body_is_decoded_and_no_cut_is_silent() {
    let api = Upstream::tls("api.test").await;
    let gate = holding(&api).start().await;
    let long = "x".repeat(300_000) + "the end";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    write!(gzip, r#"{{"long":"{long}","amount":9007199254740993}}"#).unwrap();
    let request = gate.agent("coder").await.post(api.url("/x")).body(gzip.finish().unwrap());
    let hold = held(request.header("content-encoding", "gzip")).await;
    let account = Account::add(&gate, "approver", &["approver"], &["approvers"]).await;
    let web = account.session(&gate).await;

    let page = web.page(&format!("/holds/{hold}")).await;
    for fact in [
        "9007199254740993",
        "This is not the whole call.",
        "Scroll to read",
        "280007 more characters",
    ] {
        assert!(page.contains(fact), "{fact}");
    }
    assert!(web.page(&format!("/holds/{hold}/raw")).await.contains("more characters)"));
    assert!(web.page(&format!("/holds/{hold}/download")).await.contains(&long));
    assert!(gate.cli(&["approvals", "show", &hold]).await.ok().contains(&long));
}

#[tokio::test]
async fn what_the_network_guard_stops_counts_as_blocked_egress() {
    let private = Upstream::plain("private.test").await;
    let pinned = Upstream::tls("pinned.test").await;
    let setup = Gate::new().policy(PERMIT_ALL).config("egress.tunnel = ['pinned.test']");
    let gate = setup.upstream(&pinned).start().await;
    let token = gate.token("coder", "coder-1").await;
    let request = gate.proxied(&token).build().unwrap().get(format!("http://{}/", private.address));
    assert_eq!(problem(request.send().await.unwrap(), 403).await["code"], "blocked");
    // A tunnel whose TLS names no host is stopped only after policy has allowed it.
    let nameless = gate.proxied(&token).tls_sni(false).build().unwrap();
    nameless.get(pinned.url("/")).send().await.unwrap_err();
    assert_eq!(gate.outcomes(1).await[0]["ending"], "blocked");
    let web = Account::add(&gate, "admin", &["admin"], &[]).await.session(&gate).await;
    for period in ["day", "week", "month"] {
        let page = web.page(&format!("/overview?period={period}")).await;
        for host in ["127.0.0.1", "pinned.test"] {
            assert!(page.contains(&format!("{host}</bdi></span> <b>1</b>")), "{page}");
        }
        assert!(super::words(&page).contains("0 allowed 0 held 2 denied"), "{page}");
    }
    private.assert_untouched();
}

#[tokio::test]
async fn a_banner_tells_of_a_bad_reload_until_it_is_mended() {
    let gate = Gate::new().policy(PERMIT_ALL).start().await;
    let web = Account::add(&gate, "admin", &["admin"], &[]).await.session(&gate).await;
    let has_banner = async || web.page("/").await.contains("previous rules are still in force");
    assert!(!has_banner().await);
    gate.write("policies/more.cedar", "permit (");
    eventually("the banner", async || has_banner().await.then_some(())).await;
    gate.write("policies/more.cedar", "");
    eventually("the banner to go", async || (!has_banner().await).then_some(())).await;
}
