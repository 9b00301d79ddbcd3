//! One span for each decided call, in the agent's trace if it names one.

use std::collections::HashMap;
use std::time::SystemTime;

use aws_lc_rs::digest;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags,
    TraceId, TraceState,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, Span};

use super::{Step, metrics};
use crate::base::text;
use crate::model::{Call, McpAction, Outcome};

pub(super) fn start(tracer: &SdkTracer, step: &Step<'_>) -> Span {
    let Step { actor, call, decided, .. } = step;
    // An approved call is the stored one, so it carries the trace of the attempt that was held.
    let parent =
        agents_trace(call).or(decided.hold.as_deref().map(holds_trace)).unwrap_or_default();
    let mut attributes = metrics::kind(call);
    let mut name = attributes.first().map(|method| method.value.to_string()).unwrap_or_default();
    let mut add = |key, value: &str| {
        attributes.push(KeyValue::new(key, text::shorten(value, 200).into_owned()))
    };
    match call {
        Call::Http(_) | Call::Tunnel(_) => add("server.address", &decided.resource),
        Call::Mcp(mcp) => {
            add("tollhouse.server", &mcp.server);
            if let McpAction::Tool { name: tool } = &mcp.action {
                add("gen_ai.operation.name", "execute_tool");
                add("gen_ai.tool.name", tool);
                name = format!("{name} {}", text::shorten(tool, 200));
            }
        }
    }
    add("tollhouse.actor", &actor.id);
    add("tollhouse.agent", &actor.agent);
    add("tollhouse.result", metrics::result(step));
    add("tollhouse.rules", &decided.rules.join(","));
    add("tollhouse.record", &step.record.to_string());
    if let Some(hold) = &decided.hold {
        add("tollhouse.hold", hold);
    }
    let began = SystemTime::now() - step.began.elapsed();
    if let Some(hold) = step.approved {
        let wait = SpanBuilder::from_name("hold")
            .with_start_time(SystemTime::UNIX_EPOCH + hold.created.as_duration().unsigned_abs());
        let wait = wait.with_attributes([KeyValue::new("tollhouse.hold", hold.id.clone())]);
        wait.start_with_context(tracer, &parent).end_with_timestamp(began);
    }
    let span = SpanBuilder::from_name(name).with_kind(SpanKind::Server).with_start_time(began);
    span.with_attributes(attributes).start_with_context(tracer, &parent)
}

pub(super) fn end(mut span: Span, call: &Call, outcome: &Outcome) {
    for attribute in metrics::how_it_ended(call, outcome) {
        if attribute.key.as_str() == "error.type" {
            span.set_status(Status::error(""));
        }
        span.set_attribute(attribute);
    }
}

/// Only `traceparent` is read. `tracestate` and `baggage` are the agent's free text.
fn agents_trace(call: &Call) -> Option<Context> {
    let parent = call.trace_parent()?.into_owned();
    let carrier = HashMap::from([("traceparent".to_owned(), parent)]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    context.has_active_span().then_some(context)
}

/// A trace that every replica derives alike, for a held call whose agent has none.
fn holds_trace(hold: &str) -> Context {
    let hash = digest::digest(&digest::SHA256, hold.as_bytes());
    let trace = TraceId::from_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default());
    let span = SpanId::from_bytes(hash.as_ref().last_chunk().copied().unwrap_or_default());
    let parent = SpanContext::new(trace, span, TraceFlags::SAMPLED, true, TraceState::NONE);
    Context::new().with_remote_span_context(parent)
}
