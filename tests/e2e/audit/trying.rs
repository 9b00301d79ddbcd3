//! Trying other rules on the past gives what a real gateway with those rules does.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{assert_has, id, permitting};
use crate::console::{Account, held, link_for_key, sent};
use crate::harness::{Gate, PERMIT_ALL, Upstream};

fn approval(group: &str, above: u32) -> String {
    let condition = format!("context.args has amount && context.args.amount > {above}");
    format!(
        r#"@id("{group}") @approval("{group}") forbid (principal, action, resource) when {{ {condition} }};"#
    )
}

fn budget(limit: u32) -> String {
    format!(
        r#"@id("total") @budget("{limit}") @sum("args.amount") @window("1h") forbid (principal, action, resource);"#
    )
}

/// One of the test's calls. Its number is in its query.
#[derive(Debug)]
struct Call {
    actor: usize,
    path: &'static str,
    amount: u32,
    /// Whether people approve it, if it is held.
    is_approved: bool,
}

const PATHS: [&str; 4] = ["/pay", "/read", "/send", "/other"];

/// Permits, labels, forbids, approvals and budgets, each present or not.
fn random_rules(random: &mut StdRng) -> String {
    let mut rules = Vec::new();
    let rule = |notes: &str, effect, when: &str| {
        format!("{notes} {effect} (principal, action, resource) when {{ {when} }};")
    };
    for (number, path) in PATHS.into_iter().enumerate() {
        let at = format!(r#"context.path == "{path}""#);
        let label = if random.random_ratio(1, 3) { r#"@label("seen")"# } else { "" };
        rules.extend(
            random
                .random_ratio(7, 8)
                .then(|| rule(&format!(r#"@id("p{number}") {label}"#), "permit", &at)),
        );
        let approval =
            format!(r#"@approval("{}")"#, ["approvers", "finance"][random.random_range(0..2)]);
        let per = ["actor", "agent"][random.random_range(0..2)];
        let budget = |limit: u32| format!(r#"@budget("{limit}") @window("1h") @per("{per}")"#);
        let above = format!(
            "{at} && context.args has amount && context.args.amount > {}",
            random.random_range(50..250)
        );
        let labelled = format!(r#"{at} && context.history.contains("seen")"#);
        for (kind, notes, when) in [
            ("large", String::new(), &above),
            ("ask", approval.clone(), &above.replace('>', "<")),
            ("after", String::new(), &labelled),
            ("ask-after", approval, &labelled),
            ("count", budget(random.random_range(1..4)), &at),
            ("sum", budget(random.random_range(200..600)) + r#" @sum("args.amount")"#, &at),
        ] {
            rules.extend(
                random
                    .random_ratio(1, 4)
                    .then(|| rule(&format!(r#"@id("{kind}{number}") {notes}"#), "forbid", when)),
            );
        }
    }
    // A label that is tested must be given somewhere.
    rules.push(rule(r#"@id("never") @label("seen")"#, "permit", r#"context.path == "/never""#));
    rules.join("\n")
}

/// What each call first meets, and whether it went ahead. A held one is retried.
async fn play(gate: &Gate, api: &Upstream, calls: &[Call]) -> Vec<(String, bool)> {
    let voter = Account::add(gate, "voter", &["approver"], &["approvers", "finance"]).await;
    let token = voter.token(gate).await;
    let mut actors = Vec::new();
    for (agent, actor) in [("a", "a-1"), ("a", "a-2"), ("b", "b-1")] {
        actors.push(gate.proxied(&gate.token(agent, actor).await).build().unwrap());
    }
    let mut met = Vec::new();
    for (number, Call { actor, path, amount, is_approved }) in calls.iter().enumerate() {
        let call = || {
            actors[*actor]
                .post(api.url(&format!("{path}?n={number}")))
                .json(&json!({ "amount": amount }))
        };
        met.push(match sent(call()).await {
            200 => ("allow".into(), true),
            428 => {
                let hold = held(call()).await;
                let shown = gate.pending().await.into_iter().find(|it| it["id"] == *hold).unwrap();
                let groups = shown["needs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| format!("1 of {}", it["group"].as_str().unwrap()));
                let groups =
                    Vec::from_iter(std::collections::BTreeSet::from_iter(groups)).join(", ");
                if *is_approved {
                    crate::console::remotely(gate, &token, &["approvals", "approve", &hold])
                        .await
                        .ok();
                    assert_eq!(sent(call()).await, 200);
                }
                (format!("hold for {groups}"), *is_approved)
            }
            _ => ("deny".into(), false),
        });
    }
    met
}

#[tokio::test]
async fn seeded_runs_under_seeded_rules_match_a_real_gateway() {
    let api = Upstream::plain("api.test").await;
    let mut kinds_of_change = std::collections::BTreeSet::new();
    for seed in 0..8 {
        let mut random = StdRng::seed_from_u64(seed);
        let old = random_rules(&mut random);
        // Half of the time only some rules change, so that budgets and labels carry over.
        let kept = old
            .lines()
            .filter(|line| seed % 2 == 0 && (line.contains("permit") || random.random_ratio(2, 3)));
        let kept = Vec::from_iter(kept).join("\n").replace("finance", "approvers");
        let id = |line: &str| line.split(' ').next().unwrap().to_owned();
        // Other people are asked about some of the same calls.
        let asked = r#"@id("asked") @approval("finance") forbid (principal, action, resource) when { context.args has amount && context.args.amount == 7 };"#;
        let (old, kept) = (
            format!("{old}\n{asked}"),
            format!("{kept}\n{}", asked.replace("finance", "approvers")),
        );
        let fresh = random_rules(&mut random);
        let fresh = fresh.lines().filter(|line| !kept.lines().any(|it| id(it) == id(line)));
        let new = Vec::from_iter([kept.as_str()].into_iter().chain(fresh)).join("\n");
        let mut calls = Vec::from_iter((0..30).map(|_| Call {
            actor: random.random_range(0..3),
            path: PATHS[random.random_range(0..4)],
            amount: if random.random_ratio(1, 8) { 7 } else { random.random_range(1..300) },
            is_approved: random.random(),
        }));
        let start = async |rules| Gate::new().policy(rules).upstream(&api).start().await;
        let (past, other) = tokio::join!(start(&old), start(&new));
        let was = play(&past, &api, &calls).await;
        // Nobody knows what people would have said, so a held call is taken to go ahead if it did then.
        calls.iter_mut().zip(&was).for_each(|(call, (_, went))| call.is_approved = *went);
        let real = Vec::from_iter(play(&other, &api, &calls).await.into_iter().map(|it| it.0));

        past.write("new/rules.cedar", &new);
        let said = past.cli(&["replay", "--all", "--json", "--policies", "new"]).await;
        assert_has(&said.stderr, &["Replayed 30 decisions"]);
        let mut tried = Vec::from_iter(was.into_iter().map(|it| it.0));
        for line in said.stdout.lines() {
            let finding: serde_json::Value = serde_json::from_str(line).unwrap();
            let number: usize =
                finding["call"].as_str().unwrap().rsplit('=').next().unwrap().parse().unwrap();
            let people = finding["other_approvers"].as_str().map(|it| format!(" for {it}"));
            tried[number] =
                format!("{}{}", finding["now"].as_str().unwrap(), people.unwrap_or_default());
            kinds_of_change.insert(format!("{} {}", finding["was"], finding["now"]));
        }
        assert_eq!(tried, real, "seed {seed}: {calls:?}\n{old}\n\n{new}");
    }
    assert_eq!(kinds_of_change.len(), 7, "{kinds_of_change:?}");
}

#[tokio::test]
async fn containment_tried_on_an_uncontained_past_traces_links_and_knows_a_runs_labels() {
    let site = axum::Router::new().fallback("See http://blog.test/post");
    let (blog, wiki) =
        (Upstream::serve("blog.test", None, site).await, Upstream::plain("wiki.corp.test").await);
    let past = permitting(&blog).upstream(&wiki).start().await;
    let real = crate::containment::contained().upstream(&blog).upstream(&wiki).start().await;
    let mut statuses = Vec::new();
    for gate in [&past, &real] {
        let agent = gate.agent("reader").await;
        statuses.clear();
        for url in [blog.url("/"), wiki.url("/"), blog.url("/post"), blog.url("/post?d=secret")] {
            statuses.push(sent(agent.get(url)).await);
        }
        gate.write(
            "work/agent.sh",
            "curl -so /dev/null -w '%{http_code}' http://blog.test/?d=folder",
        );
        let mut run = gate.command(&["run", "--agent", "coder", "--", "sh", "agent.sh"]);
        statuses.push(
            crate::harness::run(run.current_dir(gate.path("work"))).await.ok().parse().unwrap(),
        );
    }
    assert_eq!(statuses, [200, 200, 200, 428, 428]);
    let policies = real.path("policies");
    let said =
        past.cli(&["replay", "--all", "--policies", policies.to_str().unwrap()]).await.failed();
    assert_has(&said, &["/post?d=secret", "/?d=folder", "3 the same, 2 changed"]);
}

#[tokio::test]
async fn changes_are_paged_under_a_url_that_outlasts_a_reload_of_the_rules() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).start().await;
    let agent = gate.agent("coder").await;
    for number in 0..210 {
        sent(agent.get(api.url(&format!("/{number}")))).await;
    }
    let web = Account::add(&gate, "auditor", &["auditor"], &[]).await.session(&gate).await;
    let tightened = PERMIT_ALL.replace(", action,", r#", action == Action::"PUT","#) + "\r\n";
    let result = web.post("/audit/replay", &[("file:test.cedar", &tightened)]).await;
    gate.reload("policies/test.cedar", &format!("// Changed since.\n{PERMIT_ALL}")).await;
    let (mut next, mut counts) =
        (Some(result.headers()["location"].to_str().unwrap().to_owned()), Vec::new());
    while let Some(path) = next {
        let html = web.page(&path).await;
        assert_has(&html, &["0 the same, 210 changed", "edited"]);
        counts.push(html.matches(" data-row").count());
        next = link_for_key(&html, 'n');
    }
    assert_eq!(counts, [100, 100, 10]);
    assert_eq!(web.get("/audit/replay?edits=AAAA&page=1").await.status(), 400);
}

#[tokio::test]
async fn a_budget_that_runs_out_while_calls_wait_stops_their_release() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).policy(&approval("approvers", 100)).start().await;
    let agent = gate.agent("coder").await;
    let pay = |path| agent.post(api.url(path)).json(&json!({"amount": 600}));
    let paths = ["/a", "/b", "/c"];
    for path in paths {
        gate.approve(&held(pay(path)).await).await;
    }
    for path in paths {
        pay(path).send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
    }
    gate.write(
        "new/rules.cedar",
        [PERMIT_ALL, &approval("approvers", 100), &budget(1000)].join("\n"),
    );
    let said = gate.cli(&["replay", "--all", "--policies", "new"]).await.failed();
    assert_has(&said, &["1 the same, 2 changed"]);
}

#[tokio::test]
async fn a_change_of_approvers_is_listed_and_a_rule_can_be_replaced() {
    let api = Upstream::plain("api.test").await;
    let gate = permitting(&api).policy(&approval("approvers", 100)).start().await;
    let agent = gate.agent("coder").await;
    for amount in [200, 200, 50] {
        sent(agent.post(api.url("/pay")).json(&json!({ "amount": amount }))).await;
    }
    let first = id(&gate.records("decision").await[0]).to_owned();
    gate.write(
        "new/rules.cedar",
        format!("{PERMIT_ALL}\n{}\n{}", approval("approvers", 100), approval("legal", 100)),
    );
    let said = gate.cli(&["replay", "--all", "--policies", "new"]).await.failed();
    let line = format!("{first}  coder-1  hold -> hold for 1 of approvers, 1 of legal");
    assert_has(&said, &[&line, "1 the same, 1 changed"]);

    let web = Account::add(&gate, "auditor", &["auditor"], &[]).await.session(&gate).await;
    for (actor, told) in [("coder-1", "1 the same, 1 changed"), ("codr-1", "No call matches")] {
        let added = format!(r#"@reason("a/b") {}"#, approval("approvers", 10));
        let form = [("actor", actor), ("rules", "now"), ("file:<added rules>.cedar", &added)];
        let result = web.post("/audit/replay", &form).await;
        assert_has(&web.page(result.headers()["location"].to_str().unwrap()).await, &[told]);
    }
}
