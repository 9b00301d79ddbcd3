//! `/healthz`, `/readyz`, `/metrics` and the public key of assertions, which need no sign-in.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use axum::{Json, Router};
use opentelemetry::KeyValue;
use serde_json::json;

use crate::console::Services;
use crate::pipeline::Gateway;
use crate::secrets::Assertions;
use crate::store;
use crate::telemetry::Telemetry;

const COUNT_EVERY: Duration = Duration::from_secs(2);

pub fn routes(gateway: &Arc<Gateway>, telemetry: &Arc<Telemetry>, services: &Services) -> Router {
    gauges(gateway, telemetry, services);
    let watched = gateway.clone();
    let telemetry = telemetry.clone();
    let ready = async move || match watched.readiness() {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    };
    let metrics = async move || ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], telemetry.scrape());
    // Liveness leaves the store out, because a restart would not bring the store back.
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .merge(gateway.secrets().assertions().map(discovery).unwrap_or_default())
}

/// What a token endpoint needs to verify the gateway's assertions.
fn discovery(Assertions { issuer, key_set, .. }: &Assertions) -> Router {
    const KEYS: &str = "/.well-known/jwks.json";
    let configuration = json!({
        "issuer": issuer,
        "jwks_uri": format!("{issuer}{KEYS}"),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256"],
    });
    Router::new()
        .route(KEYS, get(Json(key_set.clone())))
        .route("/.well-known/openid-configuration", get(Json(configuration)))
}

fn gauges(gateway: &Arc<Gateway>, telemetry: &Telemetry, services: &Services) {
    let meter = telemetry.meter();
    let watched = gateway.clone();
    let ready = meter.u64_observable_gauge("tollhouse.ready");
    let ready = ready.with_description("Whether calls can be recorded");
    ready
        .with_callback(move |gauge| gauge.observe(watched.readiness().is_ok().into(), &[]))
        .build();
    let rules = services.rules.clone();
    let stale = meter.u64_observable_gauge("tollhouse.rules.stale");
    let stale = stale.with_description("Whether the last reload failed");
    stale
        .with_callback(move |gauge| gauge.observe(rules.load_error().is_some().into(), &[]))
        .build();

    // Read on a timer, so that scrapes cannot load the store or hang with it.
    let totals = Arc::new(ArcSwap::<Vec<(String, i64)>>::default());
    let pending = totals.clone();
    let decided = totals.clone();
    let store = services.state.store.clone();
    let gauge = meter.i64_observable_gauge("tollhouse.holds.pending");
    let gauge = gauge.with_description("Holds that wait for a person, across replicas");
    gauge
        .with_callback(move |gauge| {
            for (_, count) in pending.load().iter().filter(|(state, _)| state == "pending") {
                gauge.observe(*count, &[]);
            }
        })
        .build();
    let counter = meter.u64_observable_counter("tollhouse.holds.decided");
    let counter = counter.with_description("Holds that people have decided, across replicas");
    counter
        .with_callback(move |counter| {
            for (state, count) in decided.load().iter().filter(|(state, _)| state != "pending") {
                counter.observe(count.unsigned_abs(), &[KeyValue::new("decision", state.clone())]);
            }
        })
        .build();
    gateway.shutdown().spawn_until_finished(async move {
        loop {
            if let Ok(read) = store::within(COUNT_EVERY, store::totals::holds(&store)).await {
                totals.store(Arc::new(read));
            }
            tokio::time::sleep(COUNT_EVERY).await;
        }
    });
}
