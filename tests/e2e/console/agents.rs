//! Agents and runs, in the console and the terminal.

use serde_json::json;

use super::{Account, Browser, held, link_for_key, remotely, sent, words};
use crate::audit::assert_has;
use crate::harness::{Gate, HOLD_IRREVERSIBLE, Upstream, run};

const RULES: &str = r#"
@id("read-docs") permit (principal, action == Action::"GET", resource)
when { [Host::"docs.test", Host::"wiki.test"].contains(resource) };
@id("refund") permit (principal in Group::"support", action == Action::"POST", resource == Host::"billing.test");
@id("close-account") permit (principal in Group::"support", action == Action::"DELETE", resource in Domain::"billing.test");
@id("report") permit (principal, action, resource == Host::"reports.test") when { principal == Agent::"reporter" };
@id("any-status") permit (principal == Agent::"monitor", action == Action::"GET", resource)
when { resource == Host::"docs.test" || context.path == "/status" };"#;

const CONFIG: &str = r#"
agent.idle.groups = ["support"]
[[credential]]
host = "billing.test"
agents = ["support"]
value = "Bearer ${KEY}"
[[credential]]
host = "reports.test"
header = "x-key"
value = "${KEY}""#;
const KEY: &str = "marker-3e9d1c7a5b";

/// One run of `support` has read a page and has a refund on hold.
async fn with_a_run() -> (Gate, Upstream) {
    let docs = Upstream::tls("docs.test").await;
    let setup = Gate::new().policy(RULES).policy(HOLD_IRREVERSIBLE).config(CONFIG).env("KEY", KEY);
    let gate = setup.upstream(&docs).host("billing.test", docs.address).start().await;
    let who = [
        "--agent",
        "support",
        "--actor",
        "ticket-1",
        "--group",
        "support",
        "--for",
        "Support-Lead",
    ];
    let token = gate.token_with(&[&who[..], &["--claim", "task=Settle\n ticket 1"]].concat()).await;
    let agent = gate.proxied(&token).build().unwrap();
    assert_eq!(sent(agent.get(docs.url("/"))).await, 200);
    held(agent.post("https://billing.test/refunds").json(&json!({ "amount": 5 }))).await;
    (gate, docs)
}

#[tokio::test]
async fn an_agent_shows_its_reach_its_credentials_and_the_permits_that_it_never_used() {
    let (gate, _docs) = with_a_run().await;
    let listed = gate.cli(&["agents", "--json"]).await.json();
    let names = Vec::from_iter(listed.iter().map(|agent| agent["name"].as_str().unwrap()));
    assert_eq!(names, ["support", "idle", "monitor", "reporter"]);
    assert_eq!(
        [&listed[0]["issuers"], &listed[0]["people"]],
        [&json!(["built-in"]), &json!(["Support-Lead"])]
    );

    let reach = async |agent| {
        let detail = gate.cli(&["agents", agent, "--json"]).await.json().remove(0);
        let place = |it: &serde_json::Value| {
            format!("{} {}", it["place"].as_str().unwrap(), it["credentials"])
        };
        let unused =
            detail["permits"].as_array().unwrap().iter().filter(|it| it["is_unused"] == true);
        let unused = Vec::from_iter(unused.map(|it| it["id"].as_str().unwrap())).join(" ");
        (Vec::from_iter(detail["reach"].as_array().unwrap().iter().map(place)).join("; "), unused)
    };
    let rest = "docs.test []; wiki.test []; billing.test and its subdomains []";
    let with_key = format!(r#"billing.test ["a key in the header authorization"]; {rest}"#);
    // Its only refund was held, and that used the permit too.
    assert_eq!(reach("support").await, (with_key, "close-account".into()));
    assert_eq!(
        reach("idle").await,
        (format!("billing.test []; {rest}"), "read-docs refund close-account".into())
    );
    let anywhere =
        r#"any host []; docs.test []; reports.test ["a key in the header x-key"]; wiki.test []"#;
    assert_eq!(reach("monitor").await.0, anywhere);

    let shown = gate.cli(&["agents", "support"]).await.ok();
    assert_has(
        &shown,
        &["Escalated: 50.0% (1 of 2 calls)", "GET docs.test", "Settle ticket 1", "live, waiting"],
    );
    assert!(!shown.contains(KEY));
    assert_has(
        &gate.cli(&["agents", "Support"]).await.failed(),
        &["no agent named", "`tollhouse agents`"],
    );
    let auditor = Account::add(&gate, "auditor", &["auditor"], &[]).await.token(&gate).await;
    let approver = Account::add(&gate, "approver", &["approver"], &[]).await.token(&gate).await;
    assert_has(
        &remotely(&gate, &auditor, &["agents", "support"]).await.ok(),
        &["close-account", "Settle ticket 1"],
    );
    for args in [&["agents", "support"][..], &["runs"]] {
        let shown = remotely(&gate, &approver, args).await.ok();
        assert!(shown.contains("ticket-1") && !shown.contains("Settle"), "{shown}");
    }
    assert_has(
        &remotely(&gate, &approver, &["runs", "ticket-1"]).await.failed(),
        &["auditor role"],
    );
}

#[tokio::test]
async fn a_security_lead_goes_from_the_agents_to_a_freeze_by_keyboard() {
    let (gate, _docs) = with_a_run().await;
    let lead = Account::add(&gate, "security-lead", &["auditor", "admin"], &[]).await;
    let mut browser = Browser::signed_in(&gate, &lead).await;
    browser.click("Runs").await;
    assert_has(&browser.text().await, &["Settle ticket 1", "the person's word", "waiting"]);
    browser.check("runs").await;
    browser.press("/").await;
    browser.run("await page.keyboard.type('support'); await page.keyboard.press('Enter'); await page.waitForURL(/agent=/)").await;
    browser.press("j Enter").await;
    browser.wait_for("Its task").await;
    browser.click("Agents").await;
    assert_has(&browser.text().await, &["Configured, and never seen.", "Acts for Support-Lead"]);
    browser.check("agents").await;
    browser.press("j Enter").await;
    browser.wait_for("Permits that it has never used").await;
    assert_has(&browser.text().await, &["1 unused permit", "a key in the header authorization"]);
    browser.check("agent").await;
    browser.on_phone().await;
    browser.press("f").await;
    browser.wait_for("What to stop").await;
    browser.click("Freeze").await;
    browser.wait_for("Holds voided: 1").await;
    browser.goto("/agents/support").await;
    browser.wait_for("See its freeze").await;
    assert_eq!(gate.cli(&["runs", "--state", "frozen", "--json"]).await.json().len(), 1);
}

#[tokio::test]
async fn runs_are_found_by_agent_person_time_and_state_and_paged_both_ways() {
    let (gate, docs) = with_a_run().await;
    gate.write("work/a.txt", "");
    let mut ended = gate.command(&["run", "--agent", "coder", "--", "touch", "b.txt"]);
    run(ended.current_dir(gate.path("work"))).await.ok();
    let job = gate.records("run_start").await[0]["actor"].as_str().unwrap().to_owned();
    for number in 0..60 {
        let token = gate.token("monitor", &format!("m-{number:02}")).await;
        assert_eq!(sent(gate.proxied(&token).build().unwrap().get(docs.url("/"))).await, 200);
    }
    gate.cli(&["audit", "erase", "--actor", "m-07", "--yes"]).await.ok();
    let listed = async |filter: &[&str]| {
        let runs = gate.cli(&[&["runs", "--json", "--limit", "100"], filter].concat()).await.json();
        Vec::from_iter(runs.iter().map(|run| run["actor"].as_str().unwrap().to_owned()))
    };
    assert_eq!(listed(&[]).await.len(), 62);
    gate.database()
        .execute("UPDATE runs SET began = 1000, latest = 2000 WHERE actor = 'm-03'")
        .await;
    for (filter, expected) in [
        (["--agent", "coder"], job.as_str()),
        (["--person", "support-lead"], "ticket-1"),
        (["--state", "waiting"], "ticket-1"),
        (["--state", "Ended"], &job),
        (["--state", "idle"], "m-03"),
        (["--state", "erased"], "m-07"),
        (["--state", "frozen"], "m-07"),
        (["--until", "1970-01-01 00:00:01 UTC"], "m-03"),
        (["--since", "2999-01-01"], ""),
    ] {
        assert_eq!(listed(&filter).await.join(" "), expected, "{filter:?}");
    }
    assert_eq!(listed(&["--state", "live"]).await.len(), 60);
    assert_has(
        &gate.cli(&["runs", "--agent", "coder"]).await.ok(),
        &["on the command line] touch b.txt"],
    );
    assert_has(
        &gate.cli(&["runs", &job]).await.ok(),
        &["created b.txt", "exited with 0", "starts with read-private"],
    );
    assert_has(
        &gate.cli(&["runs", "--since", "1h", "--until", "2h"]).await.failed(),
        &["after its end"],
    );

    let web = Account::add(&gate, "auditor", &["auditor"], &[]).await.session(&gate).await;
    let ids = |html: &str| {
        Vec::from_iter(
            words(html.split_once("<ol").unwrap().1)
                .split(' ')
                .filter(|it| it.starts_with("m-"))
                .map(str::to_owned),
        )
    };
    let first = web.page("/runs?agent=monitor").await;
    let second = web.page(&format!("/runs{}", link_for_key(&first, 'n').unwrap())).await;
    assert_eq!([ids(&first), ids(&second)].concat(), listed(&["--agent", "monitor"]).await);
    assert_eq!([link_for_key(&first, 'p'), link_for_key(&second, 'n')], [None, None]);
    let back = web.page(&format!("/runs{}", link_for_key(&second, 'p').unwrap())).await;
    assert_eq!((ids(&back), link_for_key(&back, 'p')), (ids(&first), None));
    assert_eq!(web.get("/runs?state=asleep").await.status(), 400);
}

#[tokio::test]
async fn a_host_that_only_a_lent_sign_in_names_is_shown_to_auditors_alone() {
    const PROFILE: &str = r#"
        command = ["true"]
        [[sign_in]]
        name = "Key"
        variables = ["KEY"]
        send = [{ host = "docs.test" }, { host = "private.test" }]"#;
    let gate = Gate::new().policy(RULES).start().await;
    let home = tempfile::TempDir::new().unwrap();
    let profiles = home.path().join("tollhouse/agents");
    std::fs::create_dir_all(&profiles).unwrap();
    std::fs::write(profiles.join("monitor.toml"), PROFILE).unwrap();
    let mut start = gate.command(&["run", "--yes", "monitor"]);
    run(start.env("XDG_CONFIG_HOME", home.path()).env("KEY", KEY)).await.ok();

    for (role, lent) in [("auditor", 2), ("approver", 1)] {
        let web = Account::add(&gate, role, &[role], &[]).await.session(&gate).await;
        let page = words(&web.page("/agents/monitor").await);
        assert_eq!(page.matches("a sign-in lent").count(), lent, "{page}");
        assert_eq!(page.contains("private.test"), role == "auditor", "{page}");
    }
}
