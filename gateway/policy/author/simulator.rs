//! Makes of an imagined call what the gateway would make of a real one, by the same code.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Explanation, TestCase};
use crate::identity::{Actor, AgentGroups, BUILTIN_ISSUER, Builtin, Grant};
use crate::model::flow::FirstSeen;
use crate::model::{Call, History, Principal, Refusal, Verdict};
use crate::policy::packs::PackSettings;
use crate::policy::{Decision, Rules, is_named_in};
use crate::secrets::Secrets;

pub struct Simulator {
    pub groups: AgentGroups,
    pub packs: PackSettings,
    pub secrets: Arc<Secrets>,
}

/// A call as policy would be given it.
pub struct Simulated {
    pub actor: Principal,
    pub call: Call,
    /// The scanner refuses it, so no rule is asked.
    leak: Option<Refusal>,
}

impl Simulator {
    pub fn actor(&self, case: &TestCase) -> Result<Principal, String> {
        Ok(principal(&identify(case, &self.groups)?, case))
    }

    pub fn simulate(&self, case: &TestCase) -> Result<Simulated, String> {
        let actor = identify(case, &self.groups)?;
        let mut call = case.call()?;
        let leak = self.secrets.inspect(&actor, &mut call).err();
        Ok(Simulated { actor: principal(&actor, case), call, leak })
    }
}

/// The actor of the token that `tollhouse token` would issue.
fn identify(case: &TestCase, groups: &AgentGroups) -> Result<Actor, String> {
    let mut grant = Grant::new(case.agent.as_deref().unwrap_or("agent"));
    // The steps of a case share an actor, and `:` is kept for outside issuers' ids.
    grant.actor = case.actor.as_ref().unwrap_or(&grant.agent).replace(':', "-");
    grant.groups = case.groups.clone().unwrap_or_default();
    groups.add(&grant.agent, &mut grant.groups);
    Builtin::imagine(&grant).map_err(|error| error.to_string())
}

/// The case's claims lie over the standard ones, or replace them if they name another issuer.
fn principal(actor: &Actor, case: &TestCase) -> Principal {
    let mut principal = Principal::clone(actor);
    let given = case.claims.clone().unwrap_or_default();
    if given.get("iss").is_some_and(|issuer| issuer != BUILTIN_ISSUER) {
        principal.claims.clear();
    }
    principal.claims.extend(given);
    principal
}

impl Simulated {
    /// With only the groups and findings that the case gives.
    pub fn as_given(case: &TestCase) -> Result<Self, String> {
        let actor = principal(&identify(case, &AgentGroups::default())?, case);
        Ok(Self { actor, call: case.call()?, leak: None })
    }

    /// For the first call of its actor, but for the labels and links that the case gives.
    pub fn decide(&self, rules: &Rules, case: &TestCase) -> Option<Decision> {
        let time = case.time.unwrap_or_else(Timestamp::now);
        let labels = case.labels.clone().unwrap_or_default();
        let history = History { labels, first_seen: Some(case.first_seen()), ..History::default() };
        rules
            .decide_after(&self.with_task(rules, history, time), &self.actor, &self.call, time)
            .ok()
    }

    /// Adds what the gateway would find in the token's `task`.
    fn with_task(&self, rules: &Rules, mut history: History, time: Timestamp) -> History {
        let first_seen = history.first_seen.take();
        let task = self.actor.claims.get("task").and_then(|task| task.as_str()).unwrap_or_default();
        let decided = rules.decide_after(&history, &self.actor, &self.call, time);
        let asked = decided.map(|it| it.history_update.untraced).unwrap_or_default().into_iter();
        let named = asked
            .filter(|one| task.contains(one) && is_named_in(task, one))
            .map(|one| (one, FirstSeen::Person));
        History {
            first_seen: Some(first_seen.into_iter().flatten().chain(named).collect()),
            ..history
        }
    }

    pub fn explain(
        &self,
        rules: &Rules,
        history: &History,
        time: Timestamp,
    ) -> Result<Explanation, String> {
        let history = &self.with_task(rules, history.clone(), time);
        let explained = rules.explain(history, &self.actor, &self.call, time);
        let explained = explained.map_err(|_| "the body is missing")?;
        let Some(leak) = &self.leak else { return Ok(explained) };
        let denied = Decision::new(Verdict::Deny, explained.decision.effect);
        let decision = Decision { reason: leak.reason.clone(), ..denied };
        Ok(Explanation { decision, rules: Vec::new() })
    }
}
