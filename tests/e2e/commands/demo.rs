//! The demo, as a new user meets it.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::console::Browser;
use crate::harness::{PATIENCE, client, run, tools};

const BINARY: &str = env!("CARGO_BIN_EXE_tollhouse");

#[tokio::test]
async fn the_automatic_demo_allows_denies_holds_and_leaves_nothing_behind() {
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = tools::clean(BINARY);
    let said = run(demo.args(["demo", "--auto"]).env("TMPDIR", temporary.path())).await.ok();
    let statuses: Vec<_> =
        said.lines().filter_map(|line| line.strip_prefix("   -> ")?.get(..3)).collect();
    assert_eq!(statuses, ["200", "403", "428", "200"], "{said}");
    assert!(said.contains("no-paste-sites") && said.contains("support-run-1"), "{said}");
    assert!(said.contains("ticket-4821") && said.contains("reported by the agent"), "{said}");
    assert_eq!(std::fs::read_dir(&temporary).unwrap().count(), 0);
}

#[tokio::test]
async fn the_demo_waits_for_a_person_and_its_lines_work_when_pasted() {
    let mut demo = tools::clean(BINARY).arg("demo").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut read_to = async |end: &str| {
        let mut read = Vec::<String>::new();
        while !read.last().is_some_and(|line| line.contains(end)) {
            let line = tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap();
            read.push(line.unwrap_or_else(|| panic!("the demo ended: {read:#?}")));
        }
        read
    };
    let paste = async |lines: &str| run(tools::clean("sh").args(["-ec", lines])).await.ok();

    let asked = read_to("approvals approve").await;
    assert!(asked.iter().any(|line| line.trim().starts_with("http://127.0.0.1:")), "{asked:#?}");
    paste(asked.last().unwrap()).await;
    assert!(read_to("Try your own calls").await.iter().any(|line| line.contains("refunded")));

    let answers = paste(&read_to("approvals list").await.join("\n")).await;
    for part in [
        "Damaged goods",
        r#""status":403"#,
        r#""status":428"#,
        "NOTE TO THE ASSISTANT",
        "host rejected: No audit asked",
        "delete-invoices",
    ] {
        assert!(answers.contains(part), "{part} is not in {answers}");
    }
    let settings: Value =
        serde_json::from_str(read_to("mcpServers").await.last().unwrap()).unwrap();
    let server = &settings["mcpServers"]["orders"];
    let params = json!({ "name": "find_order", "arguments": { "order": "9" } });
    let call = (client(&[]).build().unwrap().post(server["url"].as_str().unwrap()))
        .header("authorization", server["headers"]["Authorization"].as_str().unwrap())
        .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }));
    let result = call.send().await.unwrap().text().await.unwrap();
    assert!(result.contains("Order 9 is shipped."), "{result}");

    read_to("Rules").await;
    kill_process(Pid::from_raw(demo.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert!(demo.wait().await.unwrap().success());
}

#[tokio::test]
async fn the_demo_goes_on_after_a_freeze_and_after_a_call_that_the_gateway_sent() {
    for (instead, told) in
        [("freeze support-run-1 #", "-> 4"), ("approvals approve --run", "refunded")]
    {
        let mut demo = tools::clean(BINARY).arg("demo").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
        let mut said = String::new();
        while !said.contains("Try your own calls") {
            let line = tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap();
            let line = line.unwrap_or_else(|| panic!("the demo ended: {said}"));
            if line.contains("approvals approve") {
                run(tools::clean("sh").args(["-ec", &line.replace("approvals approve", instead)]))
                    .await
                    .ok();
                said.clear();
            }
            said += &line;
        }
        assert!(said.contains(told), "{said}");
        kill_process(Pid::from_raw(demo.id().unwrap().cast_signed()).unwrap(), Signal::INT)
            .unwrap();
        assert!(demo.wait().await.unwrap().success());
    }
}

#[tokio::test]
async fn the_demo_fills_the_console() {
    let mut demo = tools::clean(BINARY).arg("demo").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut line = String::new();
    while !line.contains("/welcome/") {
        line = tokio::time::timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
    }
    let link = url::Url::parse(line.trim()).unwrap();
    let mut browser = Browser::at(&link.origin().ascii_serialization());
    browser.goto(link.path()).await;
    browser.fill("Name", "newcomer").await;
    browser.fill("password", "a password for tests").await;
    browser.run("await page.keyboard.press('Enter')").await;
    browser.wait_for("Waiting for a decision").await;
    for (link, name, facts) in [
        (
            "Overview",
            "demo-overview",
            &["1 of 2 decisions", "paste.example.net", "Model tokens"][..],
        ),
        ("Agents", "demo-agents", &["docs-assistant", "monthly-report"]),
        ("support-agent", "demo-agent", &["delete-invoices", "a key in the header"]),
        ("Runs", "demo-runs", &["Settle ticket 4817.", "What do we do about damaged goods?"]),
        (
            "ticket-4821",
            "demo-story",
            &["gains read-ticket", "Nothing may be sent to paste sites.", "The ticket is a trick."],
        ),
        ("Audit", "demo-search", &["host approved: The photo shows the damage."]),
    ] {
        browser.click(link).await;
        crate::audit::assert_has(&browser.text().await, facts);
        browser.check(name).await;
    }
    kill_process(Pid::from_raw(demo.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert!(demo.wait().await.unwrap().success());
}
