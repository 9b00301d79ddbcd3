//! Metrics in a real Prometheus, traces at an OTLP receiver, and JSON logs.

use std::collections::HashSet;
use std::process::Stdio;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};

use super::routing_to;
use crate::harness::{Gate, Seen, Upstream, client, eventually, problem, run, tools};

const MARKER: &str = "marker-of-content";

/// Holds a call, decides it, and repeats it.
async fn decide(gate: &Gate, path: &str, decision: &str, headers: http::HeaderMap) {
    let agent = gate.direct(&gate.token("payer", "payer-1").await);
    let pay = || agent.post(gate.url(&format!("/route/bank/{MARKER}/{path}"))).body(MARKER);
    let pending = problem(pay().headers(headers).send().await.unwrap(), 428).await;
    gate.cli(&["approvals", decision, pending["hold"].as_str().unwrap()]).await.ok();
    assert_eq!(pay().send().await.unwrap().status() == 200, decision == "approve");
}

#[tokio::test]
async fn every_dashboard_query_returns_data_from_a_real_prometheus() {
    let bank = Upstream::plain("bank.test").await;
    let gate = routing_to(&bank).start().await;
    let address = format!("{}:9090", gate.agents().ip());
    let job =
        json!({ "job_name": "tollhouse", "static_configs": [{ "targets": [gate.console()] }] });
    let config = json!({ "global": { "scrape_interval": "500ms" }, "scrape_configs": [job] });
    gate.write("prometheus.yml", config.to_string());
    let mut server = tools::clean("prometheus");
    server.current_dir(gate.folder()).arg(format!("--web.listen-address={address}"));
    server.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
    let _server = server.stderr(Stdio::null()).spawn().unwrap();
    let http = client(&[]).build().unwrap();
    let value = async |query: &str| {
        let query = query.replace("$__rate_interval", "5m").replace("$__range", "5m");
        let request = http.get(format!("http://{address}/api/v1/query")).query(&[("query", query)]);
        let answer: Value = request.send().await.ok()?.json().await.ok()?;
        assert_ne!(answer["status"], "error", "{answer}");
        let values = answer["data"]["result"].as_array()?.iter();
        values
            .filter_map(|series| series["value"][1].as_str()?.parse::<f64>().ok())
            .find(|v| v.is_finite())
    };
    eventually("a first scrape", async || value("tollhouse_calls_total").await).await;

    // Twice, since a rate needs two samples of a series.
    for round in 1..=2 {
        decide(&gate, &format!("a{round}"), "approve", Default::default()).await;
        decide(&gate, &format!("r{round}"), "reject", Default::default()).await;
        problem(
            gate.agent("payer")
                .await
                .get(format!("http://{}/", gate.console()))
                .send()
                .await
                .unwrap(),
            403,
        )
        .await;
        let resumed = async || value("tollhouse_resume_duration_seconds_count").await;
        eventually("a scrape", async || resumed().await.filter(|count| *count == f64::from(round)))
            .await;
    }
    let dashboard = std::fs::read_to_string(tools::source("dashboards/tollhouse.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap();
        eventually(query, async || value(query).await).await;
    }
    let rejected = "tollhouse_holds_decided_total{decision='rejected'}";
    eventually(rejected, async || value(rejected).await.filter(|count| *count == 2.0)).await;

    let scraped = http.get(format!("http://{}/metrics", gate.console())).send().await.unwrap();
    let scraped = scraped.text().await.unwrap();
    assert!(![MARKER, "payer", "bank"].iter().any(|name| scraped.contains(name)), "{scraped}");
    let alerts = std::fs::read_to_string(tools::source("dashboards/alerts.yml")).unwrap();
    for metric in regex::Regex::new(r"tollhouse_\w+").unwrap().find_iter(&alerts) {
        assert!(scraped.contains(metric.as_str()), "no metric {}", metric.as_str());
    }
}

#[tokio::test]
async fn the_alerts_pass_their_tests() {
    let mut promtool = tools::clean("promtool");
    promtool.current_dir(tools::source("dashboards")).args(["test", "rules", "alerts.test.yml"]);
    assert!(run(&mut promtool).await.ok().contains("SUCCESS"));
}

#[tokio::test]
async fn a_held_call_is_one_connected_trace() {
    let receive = axum::Router::new().fallback(async |_: axum::body::Bytes| ());
    let (bank, collector) =
        (Upstream::plain("bank.test").await, Upstream::serve("otlp.test", None, receive).await);
    let setup = routing_to(&bank)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", collector.address));
    let setup =
        setup.env("OTEL_BSP_SCHEDULE_DELAY", "50").env("OTEL_METRIC_EXPORT_INTERVAL", "200");
    let gate = setup.start().await;
    let (trace, parent) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
    let traced =
        [("traceparent".parse().unwrap(), format!("00-{trace}-{parent}-01").parse().unwrap())];
    decide(&gate, "traced", "approve", traced.into_iter().collect()).await;
    decide(&gate, "untraced", "approve", Default::default()).await;

    let posted =
        |path: &'static str| collector.seen().into_iter().filter(move |seen| seen.target == path);
    let spans: Vec<Span> = eventually("the spans", async || {
        let exports = posted("/v1/traces")
            .filter_map(|seen| ExportTraceServiceRequest::decode(&*seen.body).ok());
        let scopes =
            exports.flat_map(|export| export.resource_spans).flat_map(|spans| spans.scope_spans);
        Some(scopes.flat_map(|scope| scope.spans).collect::<Vec<_>>())
            .filter(|spans| spans.len() == 6)
    })
    .await;
    let (agents, own): (Vec<_>, Vec<_>) =
        spans.iter().partition(|span| hex::encode(&span.trace_id) == trace);
    for spans in [&agents, &own] {
        assert_eq!(
            spans.iter().map(|span| &span.name).collect::<Vec<_>>(),
            ["POST", "hold", "POST"]
        );
        assert_eq!(
            spans.iter().map(|s| (&s.trace_id, &s.parent_span_id)).collect::<HashSet<_>>().len(),
            1
        );
    }
    assert_eq!(hex::encode(&agents[0].parent_span_id), parent);
    assert!(format!("{:?}", agents[2]).contains("http.response.status_code"));

    eventually("the metrics", async || {
        let export =
            ExportMetricsServiceRequest::decode(&*posted("/v1/metrics").next_back()?.body).ok()?;
        format!("{export:?}").contains("http.server.request.duration").then_some(())
    })
    .await;
    assert!(
        collector.seen().iter().all(|seen| !String::from_utf8_lossy(&seen.body).contains(MARKER))
    );
}

#[tokio::test]
async fn a_collector_that_never_answers_stops_neither_calls_nor_the_exit() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let bank = Upstream::plain("bank.test").await;
    let setup = routing_to(&bank)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", silent.local_addr().unwrap()));
    let setup =
        setup.env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000").env("OTEL_BSP_MAX_QUEUE_SIZE", "4");
    let mut gate = setup.env("TOLLHOUSE_LOG_FORMAT", "json").start().await;
    let agent = gate.direct(&gate.token("reader", "reader-1").await);
    for _ in 0..30 {
        assert_eq!(agent.get(gate.url("/route/bank/")).send().await.unwrap().status(), 200);
    }
    gate.stop().await;
    let logs: Vec<Value> =
        gate.stderr().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(logs.iter().any(|line| line["message"] == "stopping" && line["level"] == "INFO"));
}

#[tokio::test]
async fn the_standard_variables_name_the_service_or_stop_the_export() {
    for (name, value, is_exported) in [
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=marker-service", true),
        ("OTEL_SDK_DISABLED", "TRUE", false),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", false),
    ] {
        let receive = axum::Router::new().fallback(async |_: axum::body::Bytes| ());
        let collector = Upstream::serve("otlp.test", None, receive).await;
        let endpoint = format!("http://{}", collector.address);
        let setup = Gate::new().env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint).env(name, value);
        let mut gate = setup.env("OTEL_METRIC_EXPORT_INTERVAL", "50").start().await;
        if is_exported {
            let is_named =
                |seen: &Seen| String::from_utf8_lossy(&seen.body).contains("marker-service");
            eventually("an export", async || collector.seen().into_iter().find(is_named)).await;
            continue;
        }
        gate.stop().await;
        collector.assert_untouched();
        assert_eq!(gate.stderr().contains("is not supported"), value == "grpc");
    }
}
