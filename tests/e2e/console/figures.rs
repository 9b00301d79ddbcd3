//! Every number on the overview and the agents' pages, against a count of what was really sent.

use std::collections::BTreeMap;

use axum::routing::post;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{Account, Session, found, held, sent, words};
use crate::harness::{Gate, Upstream, client, eventually};
use crate::mcp::{Era, Mock, Rpc, pinned};

const RULES: &str = r#"
@id("read") permit (principal, action == Action::"GET", resource);
@id("write") permit (principal, action in [Action::"POST", Action::"DELETE"], resource);
@id("tools") permit (principal, action, resource == Server::"bank");
@id("ask") @approval("approvers") forbid (principal, action == Action::"DELETE", resource);"#;
const AGENTS: [&str; 3] = ["clerk", "coder", "reader"];

/// What the test did, by the agent and a name such as `allowed` or `blocked a.test`.
#[derive(Default)]
struct Sent(BTreeMap<(String, String), u64>);

impl Sent {
    fn add(&mut self, agent: &str, names: &[&str], count: u64) {
        for (agent, name) in names.iter().flat_map(|name| [(agent, name), ("", name)]) {
            *self.0.entry((agent.into(), name.to_string())).or_default() += count;
        }
    }

    fn get(&self, agent: &str, name: &str) -> u64 {
        self.0.get(&(agent.into(), name.into())).copied().unwrap_or(0)
    }

    fn calls(&self, agent: &str) -> u64 {
        ["allowed", "held", "denied"].iter().map(|name| self.get(agent, name)).sum()
    }

    fn with_prefix<'a>(
        &'a self,
        agent: &'a str,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a str, u64)> {
        let own = self.0.iter().filter(move |((by, _), _)| by == agent);
        own.filter_map(move |((_, name), count)| Some((name.strip_prefix(prefix)?, *count)))
    }
}

/// States the tokens that it is asked to. A long stream has them beyond what the log keeps.
fn model() -> axum::Router {
    let answer = async |axum::Json(prompt): axum::Json<Value>| {
        let usage = json!({ "usage": { "prompt_tokens": prompt["in"], "completion_tokens": prompt["out"] } });
        let text = format!("data: {}\n\n", json!({ "text": "word" }))
            .repeat(prompt["words"].as_u64().unwrap() as usize);
        let body =
            if text.is_empty() { usage.to_string() } else { format!("{text}data: {usage}\n\n") };
        ([("content-type", "text/event-stream")], body)
    };
    axum::Router::new().route("/v1/chat/completions", post(answer)).fallback("ok")
}

fn percent(part: u64, whole: u64) -> String {
    if whole == 0 { "–".into() } else { format!("{:.1}%", part as f64 * 100.0 / whole as f64) }
}

#[track_caller]
fn assert_figures(page: &str, sent: &Sent, agent: &str) {
    let get = |name| sent.get(agent, name);
    let (calls, decided) = (sent.calls(agent), get("approved") + get("rejected"));
    let mut figures = vec![
        format!("95th percentile of {} released", get("released")),
        format!("Blocked egress {} calls", get("blocked")),
        format!(
            "Rejection rate {} {} of {decided} decisions",
            percent(get("rejected"), decided),
            get("rejected")
        ),
        format!("Escalated {} {} of {calls} calls", percent(get("held"), calls), get("held")),
        format!("verdict {} allowed {} held {} denied", get("allowed"), get("held"), get("denied")),
    ];
    figures.extend((get("in") > 0).then(|| format!("tokens {} in {} out", get("in"), get("out"))));
    figures.extend((get("held") > 0).then(|| format!("hold most ask {} ", get("held"))));
    figures.extend((decided > 0).then(|| format!("Under a minute {decided} ")));
    figures.extend(
        sent.with_prefix(agent, "blocked ").map(|(host, count)| format!("{host} {count} ")),
    );
    for figure in figures {
        assert!(page.contains(&figure), "{figure:?} is not in {page}");
    }
}

/// A number of calls links to a search that finds just as many.
async fn assert_links_lead_to_their_calls(web: &Session, html: &str) {
    let link = regex::Regex::new(r#"<a href="(/audit\?[^"]+)">(\d+)</a>"#).unwrap();
    let links =
        Vec::from_iter(link.captures_iter(html).filter(|it| !it[1].contains("verdict=prompt")));
    assert!(links.len() > 5, "{html}");
    for link in links {
        let path = link[1].replace("&amp;", "&");
        assert_eq!(found(web, &path).await.len().to_string(), link[2], "{path}");
    }
}

async fn assert_pages(web: &Session, sent: &Sent) {
    for period in ["day", "week", "month"] {
        assert_figures(&words(&web.page(&format!("/overview?period={period}")).await), sent, "");
    }
    let list = words(&web.page("/agents").await);
    for agent in AGENTS.into_iter().filter(|agent| sent.calls(agent) > 0) {
        let get = |name| sent.get(agent, name);
        let (runs, tokens) = (sent.with_prefix(agent, "run ").count(), get("in") + get("out"));
        let (calls, held, denied) = (sent.calls(agent), get("held"), get("denied"));
        let row = format!(
            "Live {runs} Runs {runs} Calls {calls} Held {held} Denied {denied} Tokens {tokens} "
        );
        let own =
            list.split(&format!("{agent} Seen")).nth(1).unwrap().split("Seen").next().unwrap();
        assert!(own.contains(&row), "{row:?} is not in {own}");

        let page = words(&web.page(&format!("/agents/{agent}")).await);
        assert_figures(&page, sent, agent);
        let used = sent
            .with_prefix(agent, "used ")
            .map(|(name, n)| format!(r"{name} Last \d+ \w+ ago {n} "));
        let permits = sent
            .with_prefix(agent, "permit ")
            .map(|(id, n)| format!(r"in use.* {id} test.cedar:\d \D+ {n} "));
        let runs = sent
            .with_prefix(agent, "run ")
            .map(|(id, n)| format!(r"newest runs.* {id} [^.]*\.[^.]*\. Calls {n} "));
        for pattern in used.chain(permits).chain(runs) {
            assert!(
                regex::Regex::new(&pattern).unwrap().is_match(&page),
                "{pattern:?} is not in {page}"
            );
        }
    }
}

/// The sum, over all replicas, of the series that have each of these in their name and labels.
async fn metric(gates: &[Gate], parts: &[&str]) -> u64 {
    let mut total = 0;
    for gate in gates {
        let scraped =
            client(&[]).build().unwrap().get(format!("http://{}/metrics", gate.console()));
        let scraped = scraped.send().await.unwrap().text().await.unwrap();
        let own = scraped
            .lines()
            .filter(|line| !line.starts_with('#') && parts.iter().all(|it| line.contains(it)));
        total +=
            own.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>();
    }
    total
}

async fn assert_prometheus_agrees(gates: &[Gate], sent: &Sent) {
    let calls = async |result: &str| {
        metric(gates, &["tollhouse_calls_total", &format!("result=\"{result}\"")]).await
    };
    let refused = metric(gates, &["tollhouse_refusals_total", "identified=\"true\""]).await;
    let stopped = metric(gates, &["tollhouse_outcomes_total", "\"blocked\""]).await;
    assert_eq!(calls("allowed").await - stopped, sent.get("", "allowed"));
    assert_eq!(calls("held").await, sent.get("", "held"));
    assert_eq!(calls("denied").await + refused + stopped, sent.get("", "denied"));
    let guarded = metric(gates, &["tollhouse_refusals_total", "\"blocked\""]).await;
    assert_eq!(calls("denied").await + guarded + stopped, sent.get("", "blocked"));
    assert_eq!(metric(gates, &["resume_duration_seconds_count"]).await, sent.get("", "released"));
    for decision in ["approved", "rejected"] {
        let decided =
            async || metric(&gates[..1], &["tollhouse_holds_decided_total", decision]).await;
        eventually(decision, async || (decided().await == sent.get("", decision)).then_some(()))
            .await;
    }
}

#[tokio::test]
async fn a_seeded_mix_is_counted_as_it_was_sent() {
    for seed in [1, 2] {
        count_a_mix(seed).await;
    }
}

async fn count_a_mix(seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let (api, private) =
        (Upstream::serve("api.test", None, model()).await, Upstream::plain("private.test").await);
    let mock = Mock::named("bank", Era::Legacy).await;
    let setup =
        mock.behind(Gate::new().policy(RULES).upstream(&api)).config("limits.content = '4 KiB'");
    let shadow = r#"permit (principal, action == Action::"PUT", resource);"#;
    let gate = pinned(setup.file("policies/shadow/other.cedar", shadow)).await;
    let other = gate.replica().start().await;
    let gates = [gate, other];
    let gate = &gates[0];
    let web = Account::add(gate, "auditor", &["auditor"], &[]).await.session(gate).await;
    let mut actors = Vec::new();
    for (agent, number) in AGENTS.into_iter().flat_map(|agent| [(agent, 1), (agent, 2)]) {
        let id = format!("{agent}-{number}");
        actors.push((agent, gate.token(agent, &id).await, id, false));
    }
    let nameless = client(&[]).build().unwrap().post(gate.url("/mcp")).json(&json!({}));
    assert_eq!(sent(nameless).await, 401);

    let mut log = Sent::default();
    for step in 0..70 {
        let via = &gates[random.random_range(0..2)];
        let (agent, token, id, is_frozen) = &mut actors[random.random_range(0..6)];
        let http = via.proxied(token).build().unwrap();
        let mut note = |names: &[&str], count| log.add(agent, names, count);
        note(&[&format!("run {id}")], 1);
        match random.random_range(0..9) {
            _ if *is_frozen => {
                assert_eq!(sent(http.get(api.url("/"))).await, 403);
                note(&["denied"], 1);
            }
            0 => {
                assert_eq!(sent(http.get(api.url("/"))).await, 200);
                note(&["allowed", "used GET api.test", "permit read"], 1);
            }
            1 | 2 => {
                let (input, output) = (random.random_range(1..30), random.random_range(1..10));
                let prompt =
                    json!({ "in": input, "out": output, "words": random.random_range(0..3) * 150 });
                assert_eq!(
                    sent(http.post(api.url("/v1/chat/completions")).json(&prompt)).await,
                    200
                );
                note(&["allowed", "used POST api.test", "permit write"], 1);
                note(&["in"], input);
                note(&["out"], output);
            }
            3 => {
                let host = ["a.test", "b.test"][random.random_range(0..2)];
                assert_eq!(sent(http.put(format!("http://{host}/"))).await, 403);
                note(&["denied", "blocked", &format!("blocked {host}")], 1);
            }
            4 => {
                assert_eq!(sent(http.get(format!("http://{}/", private.address))).await, 403);
                note(&["denied", "blocked", "blocked 127.0.0.1"], 1);
            }
            5 => {
                let url = via.url("/mcp/bank");
                let call = |method, params| json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
                let direct = via.direct(token);
                assert_eq!(sent(direct.post(&url).json(&call("tools/list", json!({})))).await, 200);
                let read = call("tools/call", json!({ "name": "read", "arguments": {} }));
                assert_eq!(sent(direct.post(&url).json(&read)).await, 200);
                note(&["allowed", "used bank/read", "permit tools"], 1);
            }
            _ => {
                let delete = || http.delete(api.url(&format!("/{step}")));
                let hold = held(delete()).await;
                note(&["held", "permit write"], 1);
                for _ in 0..random.random_range(0..3) {
                    assert_eq!(held(delete()).await, hold);
                }
                match random.random_range(0..4) {
                    0 => {}
                    1 => {
                        gate.cli(&["approvals", "reject", &hold]).await.ok();
                        assert_eq!(sent(delete()).await, 403);
                        note(&["rejected"], 1);
                    }
                    choice => {
                        gate.approve(&hold).await;
                        note(&["approved"], 1);
                        if choice == 2 {
                            assert_eq!(sent(delete()).await, 200);
                            note(&["released", "used DELETE api.test"], 1);
                        }
                    }
                }
            }
        }
        match step {
            25 | 40 => drop(gate.cli(&["freeze", id]).await.ok()),
            50 | 69 => drop(gate.cli(&["audit", "erase", "--actor", id, "--yes"]).await.ok()),
            // The counts then come from several batches.
            _ if step % 16 == 0 => drop(web.page("/overview").await),
            _ => {}
        }
        *is_frozen |= [25, 40, 50, 69].contains(&step);
    }
    private.assert_untouched();
    let decisions = gate.records("decision").await;
    assert!(decisions.iter().any(|it| it["shadow"]["verdict"] == "allow"));
    gate.outcomes(decisions.iter().filter(|it| it["disposition"] == "forwarded").count()).await;

    assert_pages(&web, &log).await;
    assert_links_lead_to_their_calls(&web, &web.page("/overview").await).await;
    assert_links_lead_to_their_calls(&web, &web.page("/agents/coder").await).await;
    assert_prometheus_agrees(&gates, &log).await;

    let tables = ["counts", "rankings", "runs", "counted_holds", "related"]
        .map(|it| format!("DELETE FROM {it};"));
    gate.database()
        .execute(&format!("BEGIN; {} UPDATE logs SET counted = 0; COMMIT", tables.concat()))
        .await;
    assert_pages(&web, &log).await;
}

#[tokio::test]
async fn handshakes_at_the_merged_endpoint_are_no_calls() {
    let mock = Mock::named("bank", Era::Legacy).await;
    let gate = pinned(mock.behind(Gate::new().policy(RULES))).await;
    for actor in ["a-1", "b-1", "c-1"] {
        Rpc::merged(&gate, actor).await.call("bank__read", json!({})).await;
    }
    let web = Account::add(&gate, "admin", &["admin"], &[]).await.session(&gate).await;
    let html = web.page("/overview").await;
    assert!(
        words(&html).contains("3 allowed 0 held 0 denied") && !html.contains("/audit?"),
        "{html}"
    );
}

#[tokio::test]
async fn the_median_wait_lies_between_the_middle_two_and_the_latency_is_the_95th_percentile() {
    let gate = Gate::new().start().await;
    let now = tollhouse::model::now().as_millisecond();
    for (number, wait) in [1500, 1900, 10_800, 11_100].into_iter().enumerate() {
        let row =
            format!("'h-{number}', 'a', 'a', 1, 'l-0', {}, {now}, 1, {now}, {wait}", now - wait);
        gate.database().execute(&format!("INSERT INTO counted_holds VALUES ({row})")).await;
    }
    let web = Account::add(&gate, "admin", &["admin"], &[]).await.session(&gate).await;
    let page = words(&web.page("/overview").await);
    assert!(
        page.contains("The median is 6 s.") && page.contains("Resume latency 11.1 ms"),
        "{page}"
    );
}
