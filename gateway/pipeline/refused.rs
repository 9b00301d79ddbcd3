//! Records of requests that were refused before policy could decide.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Admission, Gateway};
use crate::audit::Log;
use crate::base::rates::Rates;
use crate::base::text;
use crate::identity::Actor;
use crate::model::{Call, Code, Content, Door, Entry, Event, Refusal, Subject};

/// Counts refusals that come too fast for a record each, so that a flood cannot fill the disk.
pub(super) struct Floods {
    log: Log,
    rates: Rates,
    counts: Mutex<HashMap<Flood, u64>>,
}

type Flood = (Option<Subject>, Door, Code);

impl Floods {
    pub(super) fn start(log: &Log) -> Arc<Self> {
        let rates = Rates::new(Duration::from_millis(200), 200);
        let floods = Arc::new(Self { log: log.clone(), rates, counts: Mutex::default() });
        let flushed = floods.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                flushed.flush();
            }
        });
        floods
    }

    pub(super) fn flush(&self) {
        let counts = std::mem::take(&mut *self.counts.lock());
        for ((subject, door, code), count) in counts {
            self.log
                .enqueue(Entry::new(subject, Event::Refused { door, code, resource: None, count }));
        }
    }
}

impl Gateway {
    /// Records a refusal that a door made by itself, and gives it the record's id.
    ///
    /// `resource` is a canonical host or a configured name, never text as the agent sent it.
    pub async fn refuse(
        &self,
        door: Door,
        actor: Option<&Actor>,
        resource: Option<&str>,
        refusal: Refusal,
    ) -> Refusal {
        let (subject, code) = (actor.map(|actor| actor.subject().clone()), refusal.code);
        self.telemetry.refused(door, code);
        let countable = matches!(code, Code::Throttled | Code::Unavailable);
        if countable || !self.floods.rates.take(actor.map_or("", |actor| &actor.id)) {
            *self.floods.counts.lock().entry((subject, door, code)).or_default() += 1;
            return refusal;
        }
        // The host's name may be the very thing that carries the secret.
        let resource = resource.filter(|_| code != Code::Leak).map(str::to_owned);
        let reason = Content::Text(text::shorten(&refusal.reason, 1000).into_owned());
        let event = Event::Refused { door, code, resource, count: 1 };
        match self.log.append(Entry::new(subject, event).with(reason)).await {
            Ok(committed) => refusal.recorded(committed.into_record()),
            Err(error) => error.into(),
        }
    }

    pub(super) async fn refuse_call(&self, actor: &Actor, call: &Call, why: Refusal) -> Admission {
        Admission::Refused(self.refuse(call.door(), Some(actor), Some(call.resource()), why).await)
    }
}
