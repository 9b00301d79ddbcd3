//! Answers an agent's calls from a recorded run, and notices where it departs from that run.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use miette::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::approval;
use crate::audit::{Reader, Search, Stored};
use crate::base::text;
use crate::keys::State;
use crate::model::Subject;
use crate::model::call::Identity;
use crate::model::{
    Body, Call, Captured, Code, Content, Decided, Disposition, Ending, Event, HttpCall, Outcome,
    Principal, RecordId, Refusal, Reply,
};
use crate::pipeline::{Played, Recording};

pub struct Playback {
    state: State,
    /// Who made the recorded calls.
    pub actor: Arc<Principal>,
    subject: Subject,
    /// Decisions that cannot be played, because their content was erased.
    pub erased: u64,
    steps: Mutex<Vec<Step>>,
    departure: watch::Sender<Option<String>>,
}

/// One call of the recorded run.
struct Step {
    record: RecordId,
    asked: Asked,
    answer: Answer,
    played: bool,
}

/// A call, as far as it is compared with another.
struct Asked {
    headline: String,
    identity: Identity,
    /// The hash of the body as sent. It is all that is known of a long one that streamed.
    sent: Option<String>,
    /// A call whose body was still to come, until its outcome says what that was.
    streaming: Option<HttpCall>,
    /// Handshakes and lists, which clients and the gateway repeat and skip as they please.
    routine: bool,
}

#[derive(Clone)]
enum Answer {
    /// The reply in this outcome record.
    Outcome(RecordId),
    Refused(Refusal),
    Unrecorded,
}

/// What a hold's later records need from its earlier ones.
#[derive(Default)]
struct HoldSoFar {
    /// The step that was last told to wait, and until when it stayed on its connection.
    waiting: Option<(usize, Timestamp)>,
    ran: Option<usize>,
    reason: Option<String>,
}

impl Asked {
    fn of(call: &Call) -> Self {
        let whole = call.as_http().filter(|http| !http.body.is_streamed());
        let identity = call.identity(&[]);
        call.release_reading();
        Self {
            headline: text::shorten(&call.headline(), 200).into_owned(),
            identity,
            sent: whole.map(|http| Captured::of(http.body.bytes(), 0).hash()),
            streaming: call
                .as_http()
                .filter(|http| http.body.is_streamed())
                .map(|http| HttpCall { body: Body::empty(), ..http.clone() }),
            routine: call.is_housekeeping(),
        }
    }

    /// Takes in the body that streamed after the decision.
    fn complete(&mut self, sent: &Captured) {
        let Some(http) = self.streaming.take() else { return };
        self.sent = Some(sent.hash());
        if sent.is_whole() {
            let call = Call::Http(HttpCall { body: Body::Whole(sent.kept.clone()), ..http });
            self.identity = call.identity(&[]);
        }
    }

    fn knows_body(&self) -> bool {
        self.identity.content.is_some() || self.sent.is_some()
    }

    /// A header that only the live call has is ignored: the gateway takes placeholders for
    /// credentials, under any name, out of a call before it records it.
    fn changed_header(&self, live: &Self) -> Option<&str> {
        let mut headers = self.identity.headers.iter();
        let changed = headers.find(|(name, hash)| live.identity.headers.get(*name) != Some(hash));
        changed.map(|(name, _)| name.as_str())
    }

    fn is(&self, live: &Self) -> bool {
        let recorded = &self.identity;
        let same_body = match (&recorded.content, &self.sent) {
            (Some(_), _) => recorded.content == live.identity.content,
            (None, Some(_)) => self.sent == live.sent,
            (None, None) => true,
        };
        recorded.target == live.identity.target && same_body && self.changed_header(live).is_none()
    }
}

struct Loader<'a> {
    reader: Reader,
    approval: &'a approval::Config,
    actor: Option<Arc<Principal>>,
    erased: u64,
    steps: Vec<Step>,
    forwarded: HashMap<RecordId, usize>,
    holds: HashMap<String, HoldSoFar>,
}

impl Loader<'_> {
    async fn decision(&mut self, stored: &Stored, decided: &Decided) -> Result<()> {
        let Some(Content::Call { actor, call, history }) = self.reader.content(stored).await?
        else {
            self.erased += 1;
            return Ok(());
        };
        let record = stored.record.id.clone();
        let time = stored.record.time;
        let hold = self.holds.entry(decided.hold.clone().unwrap_or_default()).or_default();
        // A call that was decided while it waited on its connection is one call, decided twice.
        let waited = hold.waiting.take().filter(|(_, until)| time < *until).map(|(step, _)| step);
        let place = waited.unwrap_or(self.steps.len());
        let refused = |code, reason: &str| {
            let refusal = Refusal::new(code, reason).by_rule(decided.rules.first().map(|r| &**r));
            let refusal = decided.hold.iter().fold(refusal, Refusal::on_hold);
            Answer::Refused(refusal.recorded(&record))
        };
        let answer = match decided.disposition {
            Disposition::Forwarded => {
                hold.ran = Some(place);
                self.forwarded.insert(record.clone(), place);
                Answer::Unrecorded
            }
            Disposition::StoredResult => {
                let ran = hold.ran.and_then(|step| self.steps.get(step));
                ran.map_or(Answer::Unrecorded, |step| step.answer.clone())
            }
            Disposition::Rejected => {
                refused(Code::Rejected, hold.reason.as_deref().unwrap_or("No reason was given."))
            }
            Disposition::Refused | Disposition::Pending => {
                let rules = self.reader.rules(&decided.snapshot).await?;
                let decision = rules.decide_after(&history, &actor, &call, time);
                let reason = decision.map(|decision| decision.reason).unwrap_or_default();
                if decided.disposition == Disposition::Pending {
                    let wait = match &*call {
                        Call::Mcp(mcp) if mcp.params.get().contains(r#""progressToken""#) => {
                            self.approval.wait_with_progress()
                        }
                        _ => self.approval.wait(),
                    };
                    hold.waiting = time.checked_add(wait).ok().map(|until| (place, until));
                    refused(Code::Pending, &reason)
                } else {
                    refused(Code::Denied, &reason)
                }
            }
        };
        let step = Step { record, asked: Asked::of(&call), answer, played: false };
        match self.steps.get_mut(place) {
            Some(waiting) => *waiting = step,
            None => self.steps.push(step),
        }
        self.actor = Some(actor);
        Ok(())
    }

    async fn record(&mut self, stored: &Stored) -> Result<()> {
        match &stored.record.event {
            Event::Decision(decided) => self.decision(stored, decided).await?,
            Event::Outcome { call, .. } => {
                let place = self.forwarded.remove(call);
                let Some(step) = place.and_then(|place| self.steps.get_mut(place)) else {
                    return Ok(());
                };
                step.answer = Answer::Outcome(stored.record.id.clone());
                if step.asked.streaming.is_some()
                    && let Some(Content::Outcome(outcome)) = self.reader.content(stored).await?
                    && outcome.ending == Ending::Completed
                    && let Some(sent) = &outcome.sent
                {
                    step.asked.complete(sent);
                }
            }
            Event::Vote { hold, approve: false, .. } => {
                if let Some(Content::Text(reason)) = self.reader.content(stored).await? {
                    self.holds.entry(hold.clone()).or_default().reason = Some(reason);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl Playback {
    pub async fn load(state: &State, approval: &approval::Config, actor: &str) -> Result<Self> {
        let reader = Reader::consistent(state).await?;
        let (steps, forwarded, holds) = Default::default();
        let mut run = Loader { reader, approval, actor: None, erased: 0, steps, forwarded, holds };
        let mut search = Search::of_actor(actor);
        while let Some(stored) = search.next(&mut run.reader).await? {
            run.record(&stored).await?;
        }
        let Some(actor) = run.actor else {
            bail!("this actor has no call to play back; {} were erased", run.erased);
        };
        let steps = run.steps.into();
        let departure = watch::Sender::new(None);
        Ok(Self {
            state: state.clone(),
            subject: Subject::from(&*actor),
            actor,
            erased: run.erased,
            steps,
            departure,
        })
    }

    /// Where the run first departed from the recording, or the recording gave out.
    pub fn departure(&self) -> watch::Receiver<Option<String>> {
        self.departure.subscribe()
    }

    /// How many calls were played, and the recorded ones that were not made.
    pub fn progress(&self) -> (usize, Vec<String>) {
        let steps = self.steps.lock();
        let (played, left): (Vec<_>, Vec<_>) =
            steps.iter().filter(|step| !step.asked.routine).partition(|step| step.played);
        (played.len(), left.into_iter().map(Step::name).collect())
    }

    /// Takes the first unplayed step that is this call. Calls made side by side may change order.
    fn find(&self, asked: &Asked, call: &Call) -> Result<Option<(String, Answer)>, String> {
        let mut steps = self.steps.lock();
        let open =
            |step: &&Step| !step.played && step.asked.identity.target == asked.identity.target;
        let like = steps.iter().find(open);
        if call.is_streamed() && like.is_some_and(|step| step.asked.knows_body()) {
            return Ok(None);
        }
        let fresh = steps.iter().position(|step| !step.played && step.asked.is(asked));
        let again = || steps.iter().rposition(|step| asked.routine && step.asked.is(asked));
        if let Some(step) = fresh.or_else(again).and_then(|place| steps.get_mut(place)) {
            step.played = true;
            return Ok(Some((step.name(), step.answer.clone())));
        }
        let number = steps.iter().filter(|step| step.played && !step.asked.routine).count() + 1;
        let next = steps.iter().find(|step| !step.played && !step.asked.routine);
        let recorded = match (steps.iter().find(open), next) {
            (Some(like), _) => match like.asked.changed_header(asked) {
                Some(header) => format!("its header {header} differs from that of {}", like.name()),
                None => format!("its body or arguments differ from those of {}", like.name()),
            },
            (None, Some(next)) => format!("the recording goes on with {}", next.name()),
            (None, None) => "the recording has ended".into(),
        };
        Err(format!("call {number}, {}, departs from the recording: {recorded}", asked.headline))
    }

    async fn play(&self, call: &Call, answer: Answer) -> Result<Played, String> {
        let record = match answer {
            Answer::Refused(refusal) => return Ok(Played::Refused(refusal)),
            Answer::Unrecorded => return Err("its outcome was never recorded".into()),
            Answer::Outcome(record) => record,
        };
        if call.is_opaque() {
            return Err("what passes through a tunnel or a WebSocket is never kept".into());
        }
        let content =
            crate::audit::content(&self.state, &record).await.map_err(|e| e.to_string())?;
        let Some(Content::Outcome(outcome)) = content else {
            return Err("its reply was erased".into());
        };
        let Outcome { ending, reply, detail, .. } = &*outcome;
        let code = match (ending, reply) {
            (Ending::Aborted, _) => return Err("its reply broke off".into()),
            (Ending::Unknown, _) => Code::UpstreamFailed,
            (_, Some(reply)) if reply.body.is_whole() => return Ok(Played::Reply(reply.clone())),
            (_, Some(Reply { body, .. })) => {
                let kept = body.kept.0.len();
                return Err(format!("only {kept} of its reply's {} bytes were kept", body.length));
            }
            (Ending::Blocked, None) => Code::Blocked,
            (Ending::Unreachable, None) => Code::Unreachable,
            (_, None) => Code::UpstreamFailed,
        };
        let refusal = Refusal::new(code, detail.clone().unwrap_or_default());
        Ok(Played::Refused(refusal.with_delivery(ending.delivery())))
    }
}

#[async_trait::async_trait]
impl Recording for Playback {
    fn subject(&self) -> &Subject {
        &self.subject
    }

    async fn answer(&self, call: &Call) -> Played {
        let asked = Asked::of(call);
        let played = match self.find(&asked, call) {
            Ok(None) => Ok(Played::NeedsBody),
            Ok(Some((name, answer))) => self
                .play(call, answer)
                .await
                .map_err(|why| format!("{name} cannot be played: {why}")),
            Err(departure) => Err(departure),
        };
        played.unwrap_or_else(|why| {
            if !asked.routine {
                let first = |known: &mut Option<String>| known.get_or_insert(why.clone()) == &why;
                self.departure.send_if_modified(first);
            }
            Played::Refused(Refusal::new(Code::NotFound, format!("This is a replay, and {why}")))
        })
    }
}

impl Step {
    fn name(&self) -> String {
        format!("{} (record {})", self.asked.headline, self.record)
    }
}
