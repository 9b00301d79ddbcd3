//! Later rounds of an approved call, in which the server gets the input that it asked for.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Admission, Gateway, Judged, Permit};
use crate::identity::Actor;
use crate::model::{Call, Code, Disposition, Hold, HoldState, RecordId, Verdict};
use crate::store;

impl Gateway {
    /// Like [`Self::admit`], for the one round that may follow the round `after` until `expires`.
    ///
    /// The call is decided again. The hold's votes stand, and a rule that they do not meet opens a
    /// new hold.
    pub async fn admit_round(
        &self,
        actor: &Arc<Actor>,
        call: Call,
        hold: &Hold,
        after: &RecordId,
        expires: Timestamp,
    ) -> Admission {
        let call = match self.receive(actor, call).await {
            Ok(call) => call,
            Err(answer) => return answer,
        };
        let judged = match self.judge(actor, call.clone()).await {
            Ok(judged) => judged,
            Err(answer) => return answer,
        };
        let covered = matches!(hold.state, HoldState::Running | HoldState::Done)
            && judged.decision.verdict != Verdict::Deny
            && judged.decision.needs.iter().all(|need| hold.meets(need));
        if !covered {
            return self.pass(actor, call).await;
        }
        let spent = self.in_time(self.spend_round(judged, &hold.id, after, expires)).await;
        spent.unwrap_or_else(|error| Admission::Refused(error.into()))
    }

    async fn spend_round(
        &self,
        judged: Judged,
        hold: &str,
        after: &RecordId,
        expires: Timestamp,
    ) -> store::Result<Admission> {
        let mut batch = self.log.begin().await?;
        let first = store::rounds::spend(batch.connection(), &after.to_string(), expires).await?;
        let disposition = if first { Disposition::Forwarded } else { Disposition::Refused };
        let record = batch.push(judged.entry(disposition, Some(hold)));
        let committed = batch.commit_with_proof(record.clone()).await?;
        Ok(if first {
            self.mark_claimed(Permit::new(self, committed, &judged, None), judged).await?
        } else {
            self.observe(&judged, &record, disposition, Some(hold), None);
            let refusal = judged.refusal_because(Code::Spent, "This round was already sent.");
            Admission::Refused(refusal.on_hold(hold).recorded(record))
        })
    }
}
