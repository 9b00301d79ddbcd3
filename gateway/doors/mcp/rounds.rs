//! Calls that go on from an earlier one: resumed by a hold's id, or repeated with input.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Context;
use super::Rejection;
use super::request::McpRequest;
use super::signed::looks_signed;
use crate::base::json::{Json, Object, raw};
use crate::base::random::random_id;
use crate::model::{Call, Code, Door, McpAction, RecordId, Refusal};
use crate::net::mcp::protocol::{self, INVALID_PARAMS, RESUME, Violation};
use crate::pipeline::{Admitted, Permit};
use crate::upstream::mcp::unusable;

const OF_A_ROUND: [&str; 2] = ["requestState", "inputResponses"];

/// Stands in for the server's `requestState` after a round that an approval covered.
#[derive(Serialize, Deserialize)]
pub struct RoundTicket {
    hold: String,
    /// The round that asked for input. Only one may follow it.
    after: RecordId,
    expires: Timestamp,
    state: Option<Json>,
}

/// Stands in for it after a round that was charged to a budget, so that the next is not.
#[derive(Serialize, Deserialize)]
struct Receipt {
    /// The key of the call's first round.
    call: String,
    /// Spent by the round that follows.
    nonce: String,
    expires: Timestamp,
    state: Option<Json>,
}

/// What each kind of input answers, by the member that only it has.
const INPUT_KINDS: [(&str, McpAction); 3] =
    [("roots", McpAction::ListRoots), ("action", McpAction::Elicit), ("model", McpAction::Sample)];

/// Only those of the request's inputs that answer a kind of request which policy governs.
pub fn governed_inputs(params: &Object) -> Option<Object<'static>> {
    let all = params.object("inputResponses")?;
    let mut governed = Object::default();
    for (name, input) in all.members() {
        if Object::of(input)
            .is_some_and(|input| INPUT_KINDS.iter().any(|(member, _)| input.get(member).is_some()))
        {
            governed.set(name, input);
        }
    }
    Some(governed)
}

fn is_resume(action: &McpAction) -> bool {
    matches!(action, McpAction::Tool { name } if name == RESUME)
}

pub fn is_continuation(action: &McpAction, params: &Object) -> bool {
    is_resume(action) || OF_A_ROUND.iter().any(|member| params.get(member).is_some())
}

pub fn hold_to_resume(params: &Object) -> Result<String, Refusal> {
    let hold = params.object("arguments").and_then(|all| Some(all.text("hold")?.trim().to_owned()));
    let reason = || format!("{RESUME} needs the argument `hold`, a hold's id.");
    hold.ok_or_else(|| Refusal::new(Code::BadRequest, reason()))
}

fn first_round(params: &Object) -> Json {
    let params = raw(params);
    let mut params = Object::of(&params).unwrap_or_default();
    params.retain(|member| !OF_A_ROUND.contains(&member));
    raw(&params)
}

impl McpRequest<'_, '_> {
    pub async fn admit_continuation(
        &mut self,
        action: McpAction,
        params: &Object<'_>,
    ) -> Result<Result<Admitted, Refusal>, Rejection> {
        if let Err(refusal) = self.check_inputs(params).await {
            return Ok(Err(refusal));
        }
        if let Some(state) = params.text("requestState").filter(|state| looks_signed(state)) {
            if let Some(receipt) = self.context.verify("receipt", &state) {
                return Ok(self.paid_round(receipt, action, params).await);
            }
            let round = self.context.verify("round", &state).ok_or_else(|| {
                Violation::new(INVALID_PARAMS, "The `requestState` was altered, or is another's.")
            })?;
            let repeated = (!is_resume(&action)).then(|| {
                protocol::call(&self.context.server.name, self.method, action, first_round(params))
            });
            return Ok(self.next_round(round, repeated, params).await);
        }
        if !is_resume(&action) {
            return Ok(self.admit(action, raw(params)).await);
        }
        Ok(match hold_to_resume(params) {
            Ok(hold) => self.resume(&hold).await,
            Err(refusal) => Err(self.context.refuse(refusal).await),
        })
    }

    /// Runs the stored call of a hold, if it is approved.
    pub async fn resume(&mut self, hold: &str) -> Result<Admitted, Refusal> {
        let gateway = self.context.gateway;
        let resumable = gateway.resumable(Door::Mcp, self.context.actor, hold).await?;
        let here = |server: &str| server == self.context.server.name;
        match resumable.call().as_mcp() {
            Some(call) if here(&call.server) && call.method == "tools/call" => {
                gateway.resume(resumable, &mut self.as_caller()).await
            }
            _ => {
                let reason = "That hold is not for a tool of this server. Repeat its call instead.";
                Err(self.context.refuse(Refusal::new(Code::BadRequest, reason)).await)
            }
        }
    }

    /// A client may send input that nobody asked for, which must not get around policy.
    pub async fn check_inputs(&self, params: &Object<'_>) -> Result<(), Refusal> {
        let inputs = params.object("inputResponses").unwrap_or_default();
        let inputs: Vec<_> = inputs.members().filter_map(|(_, input)| Object::of(input)).collect();
        for (member, action) in INPUT_KINDS {
            let given =
                |input: &Object| input.get(member).is_some() || input.spells(&[member]).is_err();
            if inputs.iter().any(given)
                && !self.rules.could_permit(self.context.actor, &self.context.server.name, &action)
            {
                let reason = "`inputResponses` answers a request that this server may not make.";
                return Err(self.context.refuse(Refusal::new(Code::Denied, reason)).await);
            }
        }
        Ok(())
    }

    /// Admits the approved call again, with the input in `params` and the server's own state.
    pub async fn next_round(
        &mut self,
        round: RoundTicket,
        repeated: Option<Call>,
        params: &Object<'_>,
    ) -> Result<Admitted, Refusal> {
        let Context { gateway, actor, .. } = self.context;
        let RoundTicket { hold, after, expires, state } = round;
        let round = gateway.round(actor, &hold, after, expires).await?;
        let stored = round.first().as_mcp().ok_or_else(|| unusable("It is not an MCP call."))?;
        let call =
            |params| protocol::call(&stored.server, &stored.method, stored.action.clone(), params);
        let first = first_round(&Object::of(&stored.params).unwrap_or_default());
        if repeated.is_some_and(|repeated| {
            gateway.call_key(actor, &repeated) != gateway.call_key(actor, &call(first.clone()))
        }) {
            let reason = "This `requestState` belongs to another call.";
            return Err(self.context.refuse(Refusal::new(Code::BadRequest, reason)).await);
        }
        let mut next = Object::of(&first).unwrap_or_default();
        let fresh = ["_meta", "inputResponses"].map(|member| (member, params.get(member)));
        for (member, value) in fresh.into_iter().chain([("requestState", state.as_deref())]) {
            value.inspect(|value| next.set(member, value));
        }
        let next = call(raw(&next));
        gateway.admit_round(round, next, &mut self.as_caller()).await
    }

    /// A receipt that is spent, too old or another call's only means that the round is charged.
    async fn paid_round(
        &mut self,
        Receipt { call, nonce, expires, state }: Receipt,
        action: McpAction,
        params: &Object<'_>,
    ) -> Result<Admitted, Refusal> {
        let Context { gateway, actor, server, .. } = self.context;
        let with = |params| protocol::call(&server.name, self.method, action.clone(), params);
        let is_paid = gateway.call_key(actor, &with(first_round(params))) == call
            && gateway.spend_nonce(&nonce, expires).await?;
        let sent = raw(params);
        let mut next = Object::of(&sent).unwrap_or_default();
        next.remove("requestState");
        state.inspect(|state| next.set("requestState", state));
        match is_paid {
            true => gateway.admit_paid_round(actor, with(raw(&next)), &mut self.as_caller()).await,
            false => self.admit(action, raw(&next)).await,
        }
    }

    /// Governs what a result asks of the client, and lets an approval cover the round that answers.
    pub async fn continue_round(
        &mut self,
        permit: &Permit,
        result: &mut Object<'_>,
    ) -> Result<(), Refusal> {
        let unreadable = || unusable("The server's requests for input cannot be read.");
        if let Some(requests) = result.get("inputRequests") {
            for (_, request) in Object::of(requests).ok_or_else(unreadable)?.members() {
                let request = Object::of(request).ok_or_else(unreadable)?;
                request.spells(&["method", "params"]).map_err(|_| unreadable())?;
                let method = request.text("method").ok_or_else(unreadable)?;
                let params = request.read("params").unwrap_or_else(|| raw(&Object::default()));
                self.admit_embedded_request(&method, params).await?;
            }
        }
        if result.text("resultType").as_deref() != Some("input_required") {
            return Ok(());
        }
        if !self.era.is_modern() {
            return Err(unusable("The server asks for input in a way that this client lacks."));
        }
        let Context { gateway, actor, .. } = self.context;
        let expires =
            Timestamp::now().checked_add(gateway.approval_lapse()).unwrap_or(Timestamp::MAX);
        let state = result.read("requestState");
        if let Some(hold) = permit.hold().map(str::to_owned) {
            let ticket = RoundTicket { hold, after: permit.record().clone(), expires, state };
            result.set("requestState", &self.context.sign("round", &ticket));
        } else if let Some(sent) = permit.call().as_mcp()
            && !self.rules.budgets(actor, permit.call()).is_empty()
        {
            let first = first_round(&Object::of(&sent.params).unwrap_or_default());
            let first = protocol::call(&sent.server, &sent.method, sent.action.clone(), first);
            let call = gateway.call_key(actor, &first);
            let receipt = Receipt { call, nonce: random_id::<16>(), expires, state };
            result.set("requestState", &self.context.sign("receipt", &receipt));
        }
        Ok(())
    }
}
