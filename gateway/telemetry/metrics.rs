//! Counters and histograms. Every label's values come from a fixed list.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::Step;
use crate::base::text::word;
use crate::model::{Call, Code, Disposition, Door, Ending, Outcome, Verdict};

const HTTP_SECONDS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1., 2.5, 5., 7.5, 10.];
const MCP_SECONDS: [f64; 14] =
    [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1., 2., 5., 10., 30., 60., 120., 300.];
const OWN_SECONDS: [f64; 12] =
    [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1., 5.];

const DOORS: [Door; 3] = [Door::Proxy, Door::Route, Door::Mcp];
const METHODS: [&str; 8] = ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "TRACE"];

pub(super) struct Metrics {
    calls: Counter<u64>,
    refusals: Counter<u64>,
    outcomes: Counter<u64>,
    admission: Histogram<f64>,
    resume: Histogram<f64>,
    http: Histogram<f64>,
    mcp: Histogram<f64>,
}

impl Metrics {
    pub(super) fn new(meter: &Meter) -> Self {
        let counter = |name, about| meter.u64_counter(name).with_description(about).build();
        let seconds = |name, about, bounds: &[f64]| {
            let histogram = meter.f64_histogram(name).with_description(about).with_unit("s");
            histogram.with_boundaries(bounds.into()).build()
        };
        let metrics = Self {
            calls: counter("tollhouse.calls", "Calls that policy decided, by what was done"),
            refusals: counter("tollhouse.refusals", "Requests refused before policy decided"),
            outcomes: counter("tollhouse.outcomes", "Calls that were let through, by their ending"),
            admission: seconds(
                "tollhouse.admission.duration",
                "Deciding and recording a call",
                &OWN_SECONDS,
            ),
            resume: seconds(
                "tollhouse.resume.duration",
                "From a retry to its approved call's release",
                &OWN_SECONDS,
            ),
            http: seconds("http.server.request.duration", "Forwarded HTTP requests", &HTTP_SECONDS),
            mcp: seconds("mcp.server.operation.duration", "Forwarded MCP requests", &MCP_SECONDS),
        };
        // A series that begins at 1 shows no increase, and the first blocked call matters most.
        for door in DOORS {
            for result in ["allowed", "denied", "held", "approved", "rejected"] {
                metrics.calls.add(0, &[door_label(door), KeyValue::new("result", result)]);
            }
            for code in [
                Code::Unauthenticated,
                Code::Blocked,
                Code::Leak,
                Code::Frozen,
                Code::Throttled,
                Code::Unavailable,
            ] {
                metrics.refusals.add(0, &refusal_labels(door, code, code != Code::Unauthenticated));
            }
            for ending in [Ending::Blocked, Ending::Unknown] {
                metrics
                    .outcomes
                    .add(0, &[door_label(door), KeyValue::new("ending", ending_word(ending))]);
            }
        }
        metrics
    }

    pub(super) fn refused(&self, door: Door, code: Code, is_identified: bool) {
        self.refusals.add(1, &refusal_labels(door, code, is_identified));
    }

    pub(super) fn decided(&self, step: &Step<'_>, took: Duration) {
        let took = took.as_secs_f64();
        self.calls.add(1, &[door_label(step.decided.door), KeyValue::new("result", result(step))]);
        self.admission.record(took, &[]);
        if step.approved.is_some() {
            self.resume.record(took, &[]);
        }
    }

    pub(super) fn ended(&self, call: &Call, outcome: &Outcome, took: Duration) {
        let ending = KeyValue::new("ending", ending_word(outcome.ending));
        self.outcomes.add(1, &[door_label(call.door()), ending]);
        let labels: Vec<_> = kind(call).into_iter().chain(how_it_ended(call, outcome)).collect();
        match call {
            Call::Mcp(_) => self.mcp.record(took.as_secs_f64(), &labels),
            Call::Http(_) => self.http.record(took.as_secs_f64(), &labels),
            Call::Tunnel(_) => {}
        }
    }
}

pub(super) fn result(Step { decided, opens_hold, .. }: &Step<'_>) -> &'static str {
    match (decided.disposition, decided.verdict) {
        (Disposition::Forwarded, _) if decided.is_routine() => "routine",
        (Disposition::Forwarded, _) if decided.hold.is_some() => "approved",
        (Disposition::Forwarded, _) => "allowed",
        (Disposition::Quiet, _) => "quiet",
        (Disposition::Pending, _) if *opens_hold => "held",
        (Disposition::Pending | Disposition::Refused, _) if decided.hold.is_some() => "repeated",
        (Disposition::Rejected, _) => "rejected",
        (Disposition::StoredResult, _) => "stored_result",
        (Disposition::Refused, Verdict::Deny) => "denied",
        (Disposition::Pending | Disposition::Refused, _) => "not_held",
    }
}

/// The conventions' attributes for the kind of request. The MCP door admits only known methods.
pub(super) fn kind(call: &Call) -> Vec<KeyValue> {
    match call {
        Call::Mcp(mcp) => vec![KeyValue::new("mcp.method.name", mcp.method.clone())],
        Call::Tunnel(_) => vec![KeyValue::new("http.request.method", "CONNECT")],
        Call::Http(http) => {
            let method =
                METHODS.into_iter().find(|known| *known == http.method).unwrap_or("_OTHER");
            vec![
                KeyValue::new("http.request.method", method),
                KeyValue::new("url.scheme", http.scheme.as_str()),
            ]
        }
    }
}

pub(super) fn how_it_ended(call: &Call, outcome: &Outcome) -> impl Iterator<Item = KeyValue> {
    let status = outcome.reply.as_ref().filter(|_| call.as_http().is_some());
    let status =
        status.map(|reply| KeyValue::new("http.response.status_code", i64::from(reply.status)));
    let error = match outcome.ending {
        Ending::Completed => None,
        Ending::Failed => Some("tool_error"),
        other => Some(ending_word(other)),
    };
    status.into_iter().chain(error.map(|error| KeyValue::new("error.type", error)))
}

fn refusal_labels(door: Door, code: Code, is_identified: bool) -> [KeyValue; 3] {
    [
        door_label(door),
        KeyValue::new("code", word(code)),
        KeyValue::new("identified", is_identified),
    ]
}

fn door_label(door: Door) -> KeyValue {
    let name = match door {
        Door::Proxy => "proxy",
        Door::Route => "route",
        Door::Mcp => "mcp",
    };
    KeyValue::new("door", name)
}

fn ending_word(ending: Ending) -> &'static str {
    match ending {
        Ending::Completed => "completed",
        Ending::Failed => "failed",
        Ending::Aborted => "aborted",
        Ending::Unknown => "unknown",
        Ending::Unreachable => "unreachable",
        Ending::Blocked => "blocked",
    }
}
