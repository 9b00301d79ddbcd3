//! Reads an actor's records into the steps of a playback.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use miette::{Result, bail};
use tokio::sync::watch;

use super::asked::Asked;
use super::{Answer, Playback, Step, opens_conversation};
use crate::approval;
use crate::audit::{Reader, Search, Stored};
use crate::keys::State;
use crate::model::run::Run;
use crate::model::{
    Call, Code, Content, Decided, Disposition, Ending, Event, Principal, RecordId, Refusal, Subject,
};
use crate::policy::Rules;
use crate::replay::Variations;

/// What a hold's later records need from its earlier ones.
#[derive(Default)]
struct HoldSoFar {
    /// The outcome of a call that the gateway sent by itself.
    result: Option<RecordId>,
    /// The step that was last told to wait, and until when it stayed on its connection.
    waiting: Option<(usize, Timestamp)>,
    ran: Option<usize>,
    reason: Option<String>,
}

struct Loader<'a> {
    reader: Reader,
    approval: &'a approval::Config,
    variations: Option<&'a Variations>,
    /// Who made the last call, and under which rules.
    last: Option<(Arc<Principal>, Arc<Rules>)>,
    erased: u64,
    steps: Vec<Step>,
    forwarded: HashMap<RecordId, usize>,
    holds: HashMap<String, HoldSoFar>,
    /// The hold of each call that the gateway sent by itself.
    sent_unattended: HashMap<RecordId, String>,
}

impl Playback {
    pub async fn load(
        state: &State,
        approval: &approval::Config,
        actor: &str,
        variations: Option<Variations>,
    ) -> Result<Self> {
        let reader = Reader::consistent(state).await?;
        let (steps, forwarded, holds) = Default::default();
        let mut run = Loader {
            reader,
            approval,
            variations: variations.as_ref(),
            last: None,
            erased: 0,
            steps,
            forwarded,
            holds,
            sent_unattended: HashMap::new(),
        };
        let mut search = Search::of_actor(actor);
        while let Some(stored) = search.next(&mut run.reader).await? {
            run.record(&stored).await?;
        }
        let Loader { last, erased, steps, .. } = run;
        let Some((actor, rules)) = last else {
            bail!("this actor has no call to play back; {erased} were erased");
        };
        let steps = steps.into();
        let departure = watch::Sender::new(None);
        Ok(Self {
            state: state.clone(),
            subject: Subject::from(&*actor),
            actor,
            erased,
            variations,
            rules,
            steps,
            departure,
        })
    }
}

impl Loader<'_> {
    async fn decision(&mut self, stored: &Stored, decided: &Decided) -> Result<()> {
        let Some(Content::Call { actor, call, history, .. }) = self.reader.content(stored).await?
        else {
            self.erased += 1;
            return Ok(());
        };
        let rules = self.reader.rules(&decided.snapshot).await?;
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
                let answer = hold.result.clone().map(Answer::Outcome);
                answer.or(ran.map(|step| step.answer.clone())).unwrap_or(Answer::Unrecorded)
            }
            Disposition::Rejected => {
                refused(Code::Rejected, hold.reason.as_deref().unwrap_or("No reason was given."))
            }
            Disposition::Quiet => {
                let decision = rules.decide_after(&history, &actor, &call, time);
                decision.ok().and_then(|it| it.quiet).map_or(Answer::Unrecorded, Answer::Quiet)
            }
            Disposition::Refused | Disposition::Pending => {
                let decision = rules.decide_after(&history, &actor, &call, time);
                let code = decision.as_ref().map_or(Code::Denied, |it| it.denial_code());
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
                    refused(code, &reason)
                }
            }
        };
        let asked = Asked::of(&call, &rules, self.variations);
        let is_optional =
            decided.disposition == Disposition::Quiet || opens_conversation(&rules, &call);
        let step = Step { record, asked, answer, played: false, is_optional };
        match self.steps.get_mut(place) {
            Some(waiting) => *waiting = step,
            None => self.steps.push(step),
        }
        self.last = Some((actor, rules));
        Ok(())
    }

    async fn record(&mut self, stored: &Stored) -> Result<()> {
        match &stored.record.event {
            // The agent did not make such a call, though it may have collected the result.
            Event::Decision(Decided { unattended: true, hold, .. }) => {
                self.sent_unattended
                    .extend(hold.clone().map(|hold| (stored.record.id.clone(), hold)));
            }
            Event::Decision(decided) => self.decision(stored, decided).await?,
            Event::Outcome { call, ending, .. } => {
                if let Some(hold) = self.sent_unattended.remove(call) {
                    self.holds.entry(hold).or_default().result = Some(stored.record.id.clone());
                }
                let place = self.forwarded.remove(call);
                let Some(step) = place.and_then(|place| self.steps.get_mut(place)) else {
                    return Ok(());
                };
                step.answer = Answer::Outcome(stored.record.id.clone());
                // A client that ends drops what it was doing on the side.
                step.is_optional |= self.variations.is_some()
                    && matches!(ending, Ending::Aborted | Ending::Unknown | Ending::Blocked);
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

/// How the actor's `tollhouse run` began.
pub async fn recorded_run(state: &State, actor: &str) -> Result<Box<Run>> {
    let mut reader = Reader::open(state).await?;
    let Some(first) = Search::of_actor(actor).next(&mut reader).await? else {
        bail!("this actor has no record")
    };
    match reader.content(&first).await? {
        Some(Content::Run(run)) => Ok(run),
        None if first.erased => bail!("this actor's content was erased"),
        _ => bail!(
            help = "`tollhouse replay --serve` plays its calls back.",
            "this actor is not a `tollhouse run`"
        ),
    }
}
