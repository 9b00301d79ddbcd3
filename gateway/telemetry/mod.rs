//! Metrics and traces, for Prometheus and over OTLP. They name calls and never hold content.

mod metrics;
mod spans;

use std::sync::Arc;
use std::time::Duration;

use miette::{IntoDiagnostic, Result, WrapErr};
use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use crate::model::{Call, Code, Decided, Door, Hold, Outcome, Principal, RecordId};
use metrics::Metrics;

const NAME: &str = "tollhouse";

pub struct Telemetry {
    metrics: Metrics,
    registry: prometheus::Registry,
    meters: SdkMeterProvider,
    traces: Option<(SdkTracerProvider, SdkTracer)>,
}

/// A decision that has been committed.
pub struct Step<'a> {
    pub actor: &'a Principal,
    pub call: &'a Call,
    pub decided: &'a Decided,
    pub record: &'a RecordId,
    /// The hold as it stood when this call claimed it.
    pub approved: Option<&'a Hold>,
    pub opens_hold: bool,
    /// When the gateway took up the call.
    pub began: std::time::Instant,
}

/// A call that was let through, until its outcome is known.
pub struct CallSpan {
    telemetry: Arc<Telemetry>,
    began: std::time::Instant,
    span: Option<Box<opentelemetry_sdk::trace::Span>>,
    /// For an approved call, the time that the metrics give its release.
    pub resume_micros: Option<u32>,
}

impl Telemetry {
    /// OpenTelemetry's own variables turn OTLP on. Exports run on threads of their own and drop
    /// what does not fit their queue, so a dead collector slows nothing.
    pub fn start() -> Result<Arc<Self>> {
        let resource = resource();

        let registry = prometheus::Registry::new();
        let scraped = opentelemetry_prometheus::exporter().with_registry(registry.clone());
        let scraped =
            scraped.scope_info_enabled(false).without_target_info().build().into_diagnostic()?;
        let mut meters =
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scraped);
        if wanted("METRICS") {
            meters =
                meters.with_periodic_exporter(otlp(MetricExporter::builder().with_http().build())?);
        }
        let meters = meters.build();
        let mut traces = None;
        if wanted("TRACES") {
            let exporter = otlp(SpanExporter::builder().with_http().build())?;
            let provider = SdkTracerProvider::builder()
                .with_resource(resource)
                .with_batch_exporter(exporter)
                .build();
            traces = Some((provider.clone(), provider.tracer(NAME)));
        }
        Ok(Arc::new(Self { metrics: Metrics::new(&meters.meter(NAME)), registry, meters, traces }))
    }

    pub fn meter(&self) -> Meter {
        self.meters.meter(NAME)
    }

    /// The answer to `/metrics`.
    pub fn scrape(&self) -> String {
        prometheus::TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    pub fn refused(&self, door: Door, code: Code, is_identified: bool) {
        self.metrics.refused(door, code, is_identified);
    }

    /// Counts a decision. Its span ends when the result is dropped or finished.
    pub fn decided(self: &Arc<Self>, step: &Step<'_>) -> CallSpan {
        let took = step.began.elapsed();
        self.metrics.decided(step, took);
        let resume_micros = step.approved.map(|_| took.as_micros().try_into().unwrap_or(u32::MAX));
        let span = self.traces.as_ref().map(|(_, tracer)| Box::new(spans::start(tracer, step)));
        CallSpan { telemetry: self.clone(), began: step.began, span, resume_micros }
    }

    /// Sends what is queued, without letting a dead collector hold up the exit.
    pub async fn flush(self: &Arc<Self>) {
        let telemetry = self.clone();
        let flushed = tokio::task::spawn_blocking(move || {
            let _ = telemetry.traces.as_ref().map(|(provider, _)| provider.shutdown());
            let _ = telemetry.meters.shutdown();
        });
        let _ = tokio::time::timeout(Duration::from_secs(2), flushed).await;
    }
}

impl CallSpan {
    pub fn finish(&mut self, call: &Call, outcome: &Outcome) {
        self.telemetry.metrics.ended(call, outcome, self.began.elapsed());
        if let Some(span) = self.span.take() {
            spans::end(*span, call, outcome);
        }
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_ascii_lowercase();
    Some(value).filter(|value| !value.is_empty())
}

/// Whether `TRACES` or `METRICS` are to be exported.
fn wanted(signal: &str) -> bool {
    let setting = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    if variable("OTEL_SDK_DISABLED").as_deref() == Some("true")
        || variable(&format!("OTEL_{signal}_EXPORTER")).as_deref() == Some("none")
        || setting("ENDPOINT").is_none()
    {
        return false;
    }
    let Some(other) = setting("PROTOCOL").filter(|protocol| protocol != "http/protobuf") else {
        return true;
    };
    tracing::error!(
        "no {} are exported, since the OTLP protocol {other:?} is not supported: name the \
         collector's HTTP port, with OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
        signal.to_ascii_lowercase()
    );
    false
}

fn resource() -> Resource {
    let detected = Resource::builder().build();
    let name = detected.get(&"service.name".into());
    match name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
        true => Resource::builder().with_service_name(NAME).build(),
        false => detected,
    }
}

fn otlp<T>(built: Result<T, opentelemetry_otlp::ExporterBuildError>) -> Result<T> {
    built.into_diagnostic().wrap_err("the OTEL_EXPORTER_OTLP_* variables are not usable")
}
