//! Calls that go on from an earlier one: resumed by a hold's id, or repeated with input.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Rejection;
use super::signed::looks_signed;
use super::turn::Turn;
use crate::base::json::{Json, Object, raw};
use crate::model::{Call, Code, Door, McpAction, RecordId, Refusal};
use crate::net::mcp::protocol::{self, INVALID_PARAMS, RESUME, Violation};
use crate::pipeline::{Admission, Permit};
use crate::upstream::Failure;
use crate::upstream::mcp::unusable;

const OF_A_ROUND: [&str; 2] = ["requestState", "inputResponses"];

/// Stands in for the server's `requestState` after a round that an approval covered.
#[derive(Serialize, Deserialize)]
pub struct Round {
    hold: String,
    /// The round that asked for input. Only one may follow it.
    after: RecordId,
    expires: Timestamp,
    state: Option<Json>,
}

fn is_resume(action: &McpAction) -> bool {
    matches!(action, McpAction::Tool { name } if name == RESUME)
}

pub fn is_special(action: &McpAction, params: &Object) -> bool {
    is_resume(action) || OF_A_ROUND.iter().any(|member| params.get(member).is_some())
}

fn first_round(params: &Object) -> Json {
    let params = raw(params);
    let mut params = Object::of(&params).unwrap_or_default();
    params.retain(|member| !OF_A_ROUND.contains(&member));
    raw(&params)
}

impl Turn<'_, '_> {
    pub async fn admit_special(
        &mut self,
        action: McpAction,
        params: &Object<'_>,
    ) -> Result<Admission, Rejection> {
        if let Err(refusal) = self.screen_input(params).await {
            return Ok(Admission::Refused(refusal));
        }
        if let Some(state) = params.text("requestState").filter(|state| looks_signed(state)) {
            let round = self.caller.verify("round", &state).ok_or_else(|| {
                Violation::new(INVALID_PARAMS, "The `requestState` was altered, or is another's.")
            })?;
            let repeated = (!is_resume(&action)).then(|| {
                protocol::call(&self.caller.server.name, self.method, action, first_round(params))
            });
            return Ok(self
                .next_round(round, repeated, params)
                .await
                .unwrap_or_else(Admission::Refused));
        }
        if !is_resume(&action) {
            return Ok(self.admit(action, raw(params)).await);
        }
        let arguments = params.object("arguments").unwrap_or_default();
        Ok(match arguments.text("hold") {
            Some(hold) => self.resume(hold.trim()).await,
            None => {
                let reason = format!("{RESUME} needs the argument `hold`, a hold's id.");
                Admission::Refused(self.caller.refuse(Refusal::new(Code::BadRequest, reason)).await)
            }
        })
    }

    /// Runs the stored call of a hold, if it is approved.
    pub async fn resume(&mut self, hold: &str) -> Admission {
        let gateway = self.caller.gateway;
        let resumable = match gateway.resumable(Door::Mcp, self.caller.actor, hold).await {
            Ok(resumable) => resumable,
            Err(refusal) => return Admission::Refused(refusal),
        };
        let here = |server: &str| server == self.caller.server.name;
        match resumable.call() {
            Call::Mcp(call) if here(&call.server) && call.method == "tools/call" => {
                gateway.resume(resumable).await
            }
            _ => {
                let reason = "That hold is not for a tool of this server. Repeat its call instead.";
                Admission::Refused(self.caller.refuse(Refusal::new(Code::BadRequest, reason)).await)
            }
        }
    }

    /// A client may send input that nobody asked for, which must not get around policy.
    pub async fn screen_input(&self, params: &Object<'_>) -> Result<(), Refusal> {
        let kinds = [
            ("roots", McpAction::ListRoots),
            ("action", McpAction::Elicit),
            ("model", McpAction::Sample),
        ];
        let inputs = params.object("inputResponses").unwrap_or_default();
        let inputs: Vec<_> = inputs.members().filter_map(|(_, input)| Object::of(input)).collect();
        for (member, action) in kinds {
            let given =
                |input: &Object| input.get(member).is_some() || input.spells(&[member]).is_err();
            if inputs.iter().any(given)
                && !self.rules.could_permit(self.caller.actor, &self.caller.server.name, &action)
            {
                let reason = "`inputResponses` answers a request that this server may not make.";
                return Err(self.caller.refuse(Refusal::new(Code::Denied, reason)).await);
            }
        }
        Ok(())
    }

    /// Admits the approved call again, with the input in `params` and the server's own state.
    pub async fn next_round(
        &mut self,
        round: Round,
        repeated: Option<Call>,
        params: &Object<'_>,
    ) -> Result<Admission, Refusal> {
        let (gateway, actor) = (self.caller.gateway, self.caller.actor);
        let hold = gateway.own_hold(Door::Mcp, actor, &round.hold).await?;
        let stored = gateway.holds.call(&hold).await?.filter(|_| Timestamp::now() < round.expires);
        let Some(Call::Mcp(stored)) = stored.as_deref() else {
            let reason = "The approval no longer covers another round of its call.";
            return Err(self.caller.refuse(Refusal::new(Code::Expired, reason)).await);
        };
        let call =
            |params| protocol::call(&stored.server, &stored.method, stored.action.clone(), params);
        let first = first_round(&Object::of(&stored.params).unwrap_or_default());
        let digest = |call: &Call| gateway.holds.digest(actor.subject(), call, &[]);
        if repeated.is_some_and(|repeated| digest(&repeated) != digest(&call(first.clone()))) {
            let reason = "This `requestState` belongs to another call.";
            return Err(self.caller.refuse(Refusal::new(Code::BadRequest, reason)).await);
        }
        let mut next = Object::of(&first).unwrap_or_default();
        let fresh = ["_meta", "inputResponses"].map(|member| (member, params.get(member)));
        for (member, value) in fresh.into_iter().chain([("requestState", round.state.as_deref())]) {
            value.inspect(|value| next.set(member, value));
        }
        let admission =
            gateway.admit_round(actor, call(raw(&next)), &hold, &round.after, round.expires).await;
        if matches!(admission, Admission::Forward(_)) {
            self.approval = Some(hold.id);
        }
        Ok(admission)
    }

    /// Governs what a result asks of the client, and lets an approval cover the round that answers.
    pub async fn continue_round(
        &mut self,
        permit: &Permit,
        result: &mut Object<'_>,
    ) -> Result<(), Failure> {
        let unreadable = || unusable("The server's requests for input cannot be read.");
        if let Some(requests) = result.get("inputRequests") {
            for (_, request) in Object::of(requests).ok_or_else(unreadable)?.members() {
                let request = Object::of(request).ok_or_else(unreadable)?;
                request.spells(&["method", "params"]).map_err(|_| unreadable())?;
                let method = request.text("method").ok_or_else(unreadable)?;
                let params = request.read("params").unwrap_or_else(|| raw(&Object::default()));
                self.govern_embedded(&method, params).await?;
            }
        }
        if result.text("resultType").as_deref() != Some("input_required") {
            return Ok(());
        }
        if !self.modern {
            return Err(unusable("The server asks for input in a way that this client lacks."));
        }
        if let Some(hold) = self.approval.clone() {
            let lapse = self.caller.gateway.config.approval.lapse.0;
            let expires = Timestamp::now().checked_add(lapse).unwrap_or(Timestamp::MAX);
            let (after, state) = (permit.record().clone(), result.read("requestState"));
            result.set(
                "requestState",
                &self.caller.sign("round", &Round { hold, after, expires, state }),
            );
        }
        Ok(())
    }
}
