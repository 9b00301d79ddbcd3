//! What each record adds to the counts. It reads only fields that erasure leaves.

use foldhash::HashMap;

use super::{About, Ranking, SPANS};
use crate::model::{
    Counts, Decided, Disposition, Erasable, Event, HoldState, Record, RecordId, Subject, Verdict,
};

/// Coding agents first send short prompts of their own, such as for a title.
const LONG_PROMPT_TOKENS: u32 = 2000;
/// An agent chooses its methods, and PostgreSQL limits the size of a key.
const MAX_NAME_BYTES: usize = 700;

/// How many records like one there were within its hour, and the time of the last.
#[derive(Clone, Copy)]
pub(super) struct Repeats {
    pub count: i64,
    pub latest: i64,
}

/// A span, its start and an agent.
pub(super) type Bucket = (i64, i64, String);
/// The earliest record of a kind, with its time.
pub(super) type First = Option<(i64, RecordId)>;

#[derive(Default)]
pub(super) struct Tally {
    pub counts: HashMap<Bucket, Counts>,
    pub names: HashMap<(Ranking, Bucket, String), Repeats>,
    pub runs: HashMap<Subject, Run>,
    pub holds: HashMap<String, Hold>,
    pub related: Vec<(About, String, i64, RecordId)>,
}

#[derive(Default)]
pub(super) struct Run {
    pub began: i64,
    /// Of what its agent did. A vote does not show that a run is live.
    pub latest: i64,
    pub ended: i64,
    pub counts: Counts,
    pub start: First,
    pub call: First,
    pub prompt: First,
    pub long_prompt: First,
}

#[derive(Default)]
pub(super) struct Hold {
    pub actor: String,
    pub agent: String,
    pub attempts: i64,
    pub opened: First,
    /// When people first decided it, and whether they approved.
    pub decided: Option<(i64, bool)>,
    /// When its call was released, and how many microseconds that took.
    pub resumed: Option<(i64, i64)>,
}

/// A name that either database takes, so that no record can stop the counting.
pub(super) fn storable(name: &str) -> String {
    name.split_at(name.floor_char_boundary(MAX_NAME_BYTES)).0.replace('\0', "")
}

fn keep_first(first: &mut First, time: i64, id: &RecordId) {
    if first.as_ref().is_none_or(|(known, other)| (time, id.seq) < (*known, other.seq)) {
        *first = Some((time, id.clone()));
    }
}

fn bucket(span: i64, time: i64, subject: &Subject) -> Bucket {
    (span, time - time.checked_rem_euclid(span).unwrap_or(time), storable(&subject.agent))
}

fn destination(decided: &Decided) -> String {
    format!("{} {}", decided.action, decided.resource)
}

impl Tally {
    /// `cause` is the earlier record that it follows from, where that matters.
    pub fn add(&mut self, record: &Record, repeats: Repeats, cause: Option<&Record>) {
        self.relate(record);
        let Some(subject) = &record.subject else { return };
        self.add_to_run(record, subject, repeats);
        match &record.event {
            Event::Decision(decided) => self.add_decision(record, subject, decided, repeats),
            Event::Refused { count, .. } => {
                let count = i64::from(u32::try_from(*count).unwrap_or(u32::MAX));
                self.add_denials(record, subject, Repeats { count, ..repeats });
            }
            Event::Outcome { .. } => self.add_outcome(record, subject, cause),
            Event::Hold { hold, state, .. } => {
                let cause = cause.filter(|cause| cause.event.hold() == Some(hold));
                match (state, cause) {
                    (HoldState::Pending, Some(call)) => self.open_hold(hold, subject, call),
                    (HoldState::Approved, Some(Record { event: Event::Vote { .. }, .. })) => {
                        self.decide_hold(hold, subject, (repeats.latest, true));
                    }
                    _ => {}
                }
            }
            Event::Vote { hold, approve: false, .. } => {
                self.decide_hold(hold, subject, (repeats.latest, false));
            }
            _ => {}
        }
    }

    fn relate(&mut self, record: &Record) {
        let (about, name) = match &record.event {
            Event::Decision(decided) if decided.is_attempt() => return,
            _ if let Some(hold) = record.hold() => (About::Hold, hold),
            Event::Erased { what: Erasable::Content, target: Some(actor), .. } => {
                (About::ErasedActor, actor.as_str())
            }
            Event::Admin { action, target: Some(target), .. } => match action.as_str() {
                "freeze" | "thaw" if let Some(actor) = target.strip_prefix("actor ") => {
                    (About::Actor, actor)
                }
                "freeze" | "thaw" => (About::Scope, target.as_str()),
                "place_legal_hold" | "lift_legal_hold" => (About::Actor, target.as_str()),
                _ => return,
            },
            _ => return,
        };
        self.related.push((about, storable(name), record.time.as_millisecond(), record.id.clone()));
    }

    fn add_to_run(&mut self, record: &Record, subject: &Subject, repeats: Repeats) {
        let is_own = match &record.event {
            Event::Decision(decided) => !decided.unattended,
            Event::Refused { .. } | Event::RunStart | Event::Files { .. } | Event::RunEnd(_) => {
                true
            }
            _ => false,
        };
        if !is_own {
            return;
        }
        let time = record.time.as_millisecond();
        let run = self.run(subject, time);
        run.latest = run.latest.max(repeats.latest);
        match &record.event {
            Event::RunStart => keep_first(&mut run.start, time, &record.id),
            Event::RunEnd(_) => run.ended = run.ended.max(time),
            Event::Decision(decided) => {
                keep_first(&mut run.call, time, &record.id);
                if decided.prompt {
                    keep_first(&mut run.prompt, time, &record.id);
                }
            }
            _ => {}
        }
        let seen = Repeats { count: 1, ..repeats };
        // The built-in issuer's ids have no prefix.
        let issuer = subject.actor.split_once(':').map_or("", |(issuer, _)| issuer);
        self.rank(Ranking::Issuer, subject, issuer, seen);
        if let Some(person) = &subject.person {
            self.rank(Ranking::Person, subject, person, seen);
        }
    }

    fn add_decision(&mut self, record: &Record, subject: &Subject, it: &Decided, repeats: Repeats) {
        if let Some(hold) = it.hold.as_ref().filter(|_| it.is_attempt()) {
            self.hold(hold, subject).attempts += repeats.count;
        }
        if it.disposition == Disposition::Forwarded && !it.is_routine() {
            self.rank(Ranking::Used, subject, &destination(it), repeats);
        }
        match it.counted_as() {
            Some(Verdict::Allow) => {
                self.count(record, subject, Counts { allowed: repeats.count, ..Counts::default() });
                it.rules.iter().for_each(|rule| self.rank(Ranking::Permit, subject, rule, repeats));
            }
            Some(_) => self.add_denials(record, subject, repeats),
            None => {}
        }
    }

    fn add_denials(&mut self, record: &Record, subject: &Subject, repeats: Repeats) {
        self.count(record, subject, Counts { denied: repeats.count, ..Counts::default() });
        if record.is_blocked_egress() {
            self.block(record, subject, repeats);
        }
    }

    fn add_outcome(&mut self, outcome: &Record, subject: &Subject, cause: Option<&Record>) {
        let Event::Outcome { call, tokens, resume_micros, .. } = &outcome.event else { return };
        let time = outcome.time.as_millisecond();
        if let Some(tokens) = tokens {
            let (tokens_in, tokens_out) = (tokens.input.into(), tokens.output.into());
            self.count(outcome, subject, Counts { tokens_in, tokens_out, ..Counts::default() });
            if tokens.input >= LONG_PROMPT_TOKENS {
                keep_first(&mut self.run(subject, time).long_prompt, time, call);
            }
        }
        let Some((call, decided)) = cause.and_then(|it| Some((it, it.event.decided()?))) else {
            return;
        };
        if let (Some(hold), Some(micros)) = (&decided.hold, resume_micros) {
            self.hold(hold, subject).resumed = Some((time, (*micros).into()));
        }
        if !outcome.is_blocked_egress() {
            return;
        }
        let latest = call.time.as_millisecond();
        self.block(call, subject, Repeats { count: 1, latest });
        // It was counted as sent before the guard stopped it.
        if !decided.is_routine() {
            self.rank(Ranking::Used, subject, &destination(decided), Repeats { count: -1, latest });
        }
        if decided.counted_as() == Some(Verdict::Allow) {
            self.count(call, subject, Counts { allowed: -1, denied: 1, ..Counts::default() });
        }
    }

    fn open_hold(&mut self, id: &str, subject: &Subject, call: &Record) {
        let Some(decided) = call.event.decided() else { return };
        let once = Repeats { count: 1, latest: call.time.as_millisecond() };
        keep_first(&mut self.hold(id, subject).opened, once.latest, &call.id);
        self.count(call, subject, Counts { held: 1, ..Counts::default() });
        decided.rules.iter().for_each(|rule| self.rank(Ranking::HoldingRule, subject, rule, once));
        decided.permits.iter().for_each(|rule| self.rank(Ranking::Permit, subject, rule, once));
        if decided.permits.is_empty() {
            self.rank(Ranking::HeldUnderSomePermit, subject, &destination(decided), once);
        }
    }

    fn decide_hold(&mut self, id: &str, subject: &Subject, decision: (i64, bool)) {
        let decided = &mut self.hold(id, subject).decided;
        *decided = Some(decided.map_or(decision, |known| known.min(decision)));
    }

    fn block(&mut self, call: &Record, subject: &Subject, repeats: Repeats) {
        self.count(call, subject, Counts { blocked: repeats.count, ..Counts::default() });
        self.rank(
            Ranking::BlockedHost,
            subject,
            call.event.resource().unwrap_or_default(),
            repeats,
        );
    }

    fn count(&mut self, record: &Record, subject: &Subject, more: Counts) {
        let time = record.time.as_millisecond();
        for span in SPANS {
            *self.counts.entry(bucket(span, time, subject)).or_default() += more;
        }
        self.run(subject, time).counts += more;
    }

    fn rank(&mut self, kind: Ranking, subject: &Subject, name: &str, more: Repeats) {
        let is_by_period = matches!(kind, Ranking::BlockedHost | Ranking::HoldingRule);
        for span in if is_by_period { &SPANS[..] } else { &[0] } {
            let key = (kind, bucket(*span, more.latest, subject), storable(name));
            let known = self.names.entry(key).or_insert(Repeats { count: 0, latest: 0 });
            known.count += more.count;
            known.latest = known.latest.max(more.latest);
        }
    }

    fn run(&mut self, subject: &Subject, time: i64) -> &mut Run {
        let run = self.runs.entry(subject.clone()).or_insert(Run { began: time, ..Run::default() });
        run.began = run.began.min(time);
        run
    }

    fn hold(&mut self, id: &str, subject: &Subject) -> &mut Hold {
        let (actor, agent) = (storable(&subject.actor), storable(&subject.agent));
        self.holds.entry(storable(id)).or_insert(Hold { actor, agent, ..Hold::default() })
    }
}
