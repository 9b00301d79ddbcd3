//! Records that are not decisions: requests refused before policy could decide, and drift.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::Gateway;
use crate::audit::Log;
use crate::base::rates::Rates;
use crate::base::text;
use crate::identity::Actor;
use crate::model::{Call, Code, Content, Door, Entry, Event, Refusal, Subject};

/// Counts refusals that come too fast for a record each, so that a flood cannot fill the disk.
pub(super) struct RefusalCounts {
    rates: Rates,
    counts: Mutex<HashMap<RefusalKind, u64>>,
}

#[derive(PartialEq, Eq, Hash)]
struct RefusalKind {
    subject: Option<Subject>,
    door: Door,
    code: Code,
}

impl RefusalCounts {
    pub fn new() -> Self {
        Self { rates: Rates::new(Duration::from_millis(200), 200), counts: Mutex::default() }
    }

    pub fn flush(&self, log: &Log) {
        let counts = std::mem::take(&mut *self.counts.lock());
        for (RefusalKind { subject, door, code }, count) in counts {
            log.enqueue(Entry::new(subject, Event::Refused { door, code, resource: None, count }));
        }
    }
}

impl Gateway {
    /// Records a refusal that was made before policy, and gives it the record's id.
    ///
    /// `resource` is a canonical host or a configured name. Boxed, since few calls come here.
    pub fn refuse(
        &self,
        door: Door,
        actor: Option<&Actor>,
        resource: Option<&str>,
        refusal: Refusal,
    ) -> impl Future<Output = Refusal> + Send {
        Box::pin(self.record_refusal(door, actor, resource, refusal))
    }

    async fn record_refusal(
        &self,
        door: Door,
        actor: Option<&Actor>,
        resource: Option<&str>,
        mut refusal: Refusal,
    ) -> Refusal {
        // The request may not have been inspected, so its host may spell a secret.
        let holds_secret =
            |host: &str| self.parts.secrets.mask(host.to_owned().into()) != host.as_bytes();
        let is_secret = resource.is_some_and(holds_secret);
        if refusal.code != Code::Leak && is_secret {
            refusal = Refusal::new(Code::Leak, "The request's host holds a credential.");
        }
        let code = refusal.code;
        let subject = actor.map(|actor| actor.subject().clone());
        self.parts.telemetry.refused(door, code, actor.is_some());
        let is_overload = matches!(code, Code::Throttled | Code::Unavailable);
        if is_overload || !self.refusals.rates.take(actor.map_or("", |actor| &actor.id)) {
            *self.refusals.counts.lock().entry(RefusalKind { subject, door, code }).or_default() +=
                1;
            return refusal;
        }
        let resource = resource.filter(|_| !is_secret).map(str::to_owned);
        let reason = Content::Text(text::shorten(&refusal.reason, 1000).into_owned());
        let event = Event::Refused { door, code, resource, count: 1 };
        match self.parts.log.append(Entry::new(subject, event).with(reason)).await {
            Ok(committed) => refusal.recorded(committed.into_record()),
            Err(error) => error.into(),
        }
    }

    pub(super) async fn refuse_call(&self, actor: &Actor, call: &Call, why: Refusal) -> Refusal {
        self.refuse(call.door(), Some(actor), Some(call.resource()), why).await
    }

    /// Records that an MCP server has departed from its pins.
    pub fn record_drift(&self, actor: &Actor, server: &str, details: String) {
        let entry =
            Entry::new(Some(actor.subject().clone()), Event::Drift { server: server.into() });
        self.parts.log.enqueue(entry.with(Content::Text(details)));
    }
}
