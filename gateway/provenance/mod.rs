//! Where a destination first appeared in a run: in the person's word, in a reply, or from the agent.

mod search;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use http::HeaderMap;
use jiff::{SignedDuration, Timestamp};

use crate::audit::{Filter, Reader, Search, Stored};
use crate::base::{heavy, text};
use crate::keys::State;
use crate::model::call::{MAX_DECODED, Reading};
use crate::model::evidence::{Provenance, Source};
use crate::model::flow::FirstSeen;
use crate::model::{Call, Content, Disposition, Effect, Event, Outcome, Principal, RecordId};
use crate::policy::{Rules, is_named_in};
use crate::store;
use search::Needles;

const MAX_TIME: Duration = Duration::from_secs(30);
pub const MAX_TIME_TO_DECIDE: Duration = Duration::from_secs(2);

struct Tracer<'a> {
    rules: &'a Rules,
    destinations: &'a [String],
    needles: Needles,
    /// By the place of a destination.
    first: HashMap<usize, Sighting>,
    /// What each forwarded call's reply will count as, by the call's record.
    awaited: HashMap<RecordId, Option<String>>,
    unread: u64,
    purpose: Purpose,
    /// Whether the actor has changed anything so far.
    has_written: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// An approver reads the result.
    Evidence,
    /// A call waits, and may pass on the result. Only an exact spelling then counts as given to
    /// the agent, and no reply after the agent's first write, which it could have composed.
    Decision,
}

#[derive(Clone)]
struct Sighting {
    source: Source,
    excerpt: String,
    record: Option<(RecordId, Timestamp)>,
}

/// Searches the actor's records for an approver, as far as the held call's record `until`.
pub async fn trace(
    state: &State,
    rules: &Rules,
    actor: &Principal,
    until: &RecordId,
    destinations: &[String],
) -> store::Result<Vec<Provenance>> {
    search(state, rules, actor, Some(until), destinations, Purpose::Evidence).await
}

/// The same for a decision: a live one, or the one in the record `until`.
pub async fn first_seen(
    state: &State,
    rules: &Rules,
    actor: &Principal,
    until: Option<&RecordId>,
    destinations: &BTreeSet<String>,
) -> store::Result<BTreeMap<String, FirstSeen>> {
    let wanted = Vec::from_iter(destinations.iter().cloned());
    let found = search(state, rules, actor, until, &wanted, Purpose::Decision).await?;
    let first_seen = |source: &Source| match source {
        Source::Reply { .. } => FirstSeen::Reply,
        source if source.is_persons_word() => FirstSeen::Person,
        _ => FirstSeen::Agent,
    };
    Ok(found.into_iter().map(|one| (one.destination, first_seen(&one.source))).collect())
}

async fn search(
    state: &State,
    rules: &Rules,
    actor: &Principal,
    until: Option<&RecordId>,
    destinations: &[String],
    purpose: Purpose,
) -> store::Result<Vec<Provenance>> {
    let needles = Needles::new(destinations).map_err(store::Error::Unreadable)?;
    let (first, awaited) = Default::default();

    let mut tracer = Tracer {
        rules,
        destinations,
        needles,
        first,
        awaited,
        unread: 0,
        purpose,
        has_written: false,
    };
    if let Some(listed) = actor.claims.get("destinations") {
        tracer.search(listed.to_string().as_bytes(), &Source::Token, None);
    }
    if let Some(task) = actor.claims.get("task") {
        tracer.search_prose(task.as_str().unwrap_or(&task.to_string()), &Source::Token, None);
    }
    let mut reader = Reader::open(state).await?;
    let last = until;
    let until = match until {
        Some(id) => reader.record(id).await?.map(|stored| stored.record.time),
        None => None,
    };
    let until = until.and_then(|time| time.checked_add(SignedDuration::from_millis(1)).ok());
    let mut search = Search::new(Filter { until, ..Filter::actor(&actor.id) }, |_, _| false);
    let began = Instant::now();
    while let Some(stored) = search.next(&mut reader).await? {
        // The call's own write is still to come when it is decided.
        let is_decided = purpose == Purpose::Decision && last == Some(&stored.record.id);
        if is_decided || tracer.is_done_before(stored.record.time) {
            break;
        }
        if began.elapsed() > MAX_TIME {
            return Ok(tracer.finish(&Source::Unknown));
        }
        tracer.read(&mut reader, &stored).await?;
    }
    let unread = tracer.unread;
    Ok(tracer.finish(&Source::Agent { unread }))
}

impl Tracer<'_> {
    fn is_done_before(&self, time: Timestamp) -> bool {
        let is_earlier = |seen: &Sighting| seen.record.as_ref().is_none_or(|(_, at)| *at < time);
        self.first.len() == self.destinations.len() && self.first.values().all(is_earlier)
    }

    async fn read(&mut self, reader: &mut Reader, stored: &Stored) -> store::Result<()> {
        let event = &stored.record.event;
        let is_wanted = match event {
            // What the gateway read for an approver never reached the agent.
            Event::Decision(decided) => !decided.unattended || decided.hold.is_some(),
            Event::Outcome { call, .. } => self.awaited.contains_key(call),
            Event::Vote { .. } | Event::RunStart => true,
            _ => false,
        };
        let content = if is_wanted { reader.content(stored).await? } else { None };
        match (event, content) {
            (Event::Decision(decided), Some(Content::Call { call, .. })) => {
                self.request(&call, stored);
                if decided.disposition == Disposition::Forwarded {
                    self.has_written |= decided.effect != Effect::Read;
                    let name = || text::shorten(&call.headline(), 200).into_owned();
                    let reply = (!self.is_prompt(&call)).then(name);
                    self.awaited.insert(stored.record.id.clone(), reply);
                }
            }
            (Event::Outcome { call, .. }, Some(Content::Outcome(outcome))) => {
                self.outcome(call, &outcome, stored);
            }
            (Event::Vote { approver, approve, .. }, Some(Content::Text(said))) => {
                let name = approver.clone();
                let source =
                    if *approve { Source::Approver { name } } else { Source::Rejection { name } };
                self.search_prose(&said, &source, Some(stored));
            }
            (_, Some(Content::Run(run))) => {
                self.search_prose(&run.command.join(" "), &Source::CommandLine, Some(stored));
            }
            _ => self.unread += u64::from(stored.erased),
        }
        Ok(())
    }

    /// A model may be reached with no pack that says so.
    fn is_prompt(&self, call: &Call) -> bool {
        let has_prompts_shape = || {
            let reading = call.as_http()?.read_body(MAX_DECODED);
            let json = reading.json().ok()?.shallow_root()?;
            json.get("model").and(json.get("messages").or(json.get("input"))).map(drop)
        };
        self.rules.model_api(call).is_some()
            || heavy::off_worker(call.weight(), has_prompts_shape).is_some()
    }

    fn request(&mut self, call: &Call, stored: &Stored) {
        let agent = Source::Agent { unread: self.unread };
        let _ = call.scan(MAX_DECODED, |part| {
            self.search(part.bytes, &agent, Some(stored));
            Ok::<_, std::convert::Infallible>(())
        });
    }

    fn outcome(&mut self, call: &RecordId, outcome: &Outcome, stored: &Stored) {
        let agent = Source::Agent { unread: self.unread };
        if let Some(sent) = &outcome.sent {
            self.search(&sent.kept.0, &agent, Some(stored));
        }
        let (Some(name), Some(reply)) = (self.awaited.remove(call), &outcome.reply) else { return };
        let name = name.filter(|_| !(self.has_written && self.purpose == Purpose::Decision));
        let source = name.map_or(agent, |call| Source::Reply { call });
        let body = &reply.body.kept.0;
        let reading =
            heavy::off_worker(body.len(), || Reading::new(&reply.headers, body, MAX_DECODED));
        let is_readable = reply.body.is_whole() && !reading.bytes().contains(&0);
        self.unread += u64::from(!is_readable && matches!(source, Source::Reply { .. }));
        for text in [&header_values(&reply.headers)[..], reading.bytes()] {
            for (place, excerpt) in self.find(text, &source) {
                // The next request can bear the same millisecond as the reply that led to it.
                let is_later = |seen: &Sighting| {
                    let is_tied = |(id, time): &(RecordId, _)| {
                        *time == stored.record.time && id != call && *id != stored.record.id
                    };
                    matches!(seen.source, Source::Agent { .. })
                        && seen.record.as_ref().is_some_and(is_tied)
                };
                if self.first.get(&place).is_none_or(is_later) {
                    self.first.insert(place, Sighting::new(&source, excerpt, Some(stored)));
                }
            }
        }
    }

    fn find(&self, text: &[u8], source: &Source) -> HashMap<usize, String> {
        // The case of a URL's letters can carry data.
        let is_exact = self.purpose == Purpose::Decision && !matches!(source, Source::Agent { .. });
        self.needles.find(text, |place, found| {
            !is_exact || self.destinations.get(place).is_some_and(|one| one.as_bytes() == found)
        })
    }

    fn search(&mut self, text: &[u8], source: &Source, stored: Option<&Stored>) {
        for (place, excerpt) in self.find(text, source) {
            self.first.entry(place).or_insert_with(|| Sighting::new(source, excerpt, stored));
        }
    }

    /// The same for what a person wrote, in which `deploy.sh` is a file and no host.
    fn search_prose(&mut self, prose: &str, source: &Source, stored: Option<&Stored>) {
        for (place, excerpt) in self.find(prose.as_bytes(), source) {
            if self.destinations.get(place).is_some_and(|one| is_named_in(prose, one)) {
                self.first.entry(place).or_insert_with(|| Sighting::new(source, excerpt, stored));
            }
        }
    }

    fn finish(mut self, otherwise: &Source) -> Vec<Provenance> {
        let each = self.destinations.iter().enumerate().map(|(place, destination)| {
            let seen = self.first.remove(&place);
            Provenance {
                destination: destination.clone(),
                source: seen.as_ref().map_or(otherwise, |seen| &seen.source).clone(),
                excerpt: seen.as_ref().map(|seen| seen.excerpt.clone()),
                record: seen.and_then(|seen| Some(seen.record?.0)),
            }
        });
        each.collect()
    }
}

impl Sighting {
    fn new(source: &Source, excerpt: String, stored: Option<&Stored>) -> Self {
        let record = stored.map(|stored| (stored.record.id.clone(), stored.record.time));
        Self { source: source.clone(), excerpt, record }
    }
}

fn header_values(headers: &HeaderMap) -> Vec<u8> {
    Vec::from_iter(headers.values().map(|value| value.as_bytes())).join(&b'\n')
}
