//! The pure function from a call to its verdict.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::facts::{Buffers, Facts, Known, Question, Unknown};
use super::history::{Charge, HistoryUpdate, Measure};
use super::reasons::{self, Cause};
use super::rule::{Role, Rule};
use super::{Decision, NeedsBody, Rules};
use crate::model::{Body, Call, Effect, History, McpAction, McpCall, Principal, Verdict};

/// What the rules have said so far.
#[derive(Default)]
struct Tally<'a> {
    permits: Vec<&'a Rule>,
    holds: Vec<(&'a Rule, Cause)>,
    labels: BTreeSet<String>,
    charges: Vec<Charge>,
    /// Something that could change the verdict has not been seen.
    pending: bool,
}

/// The rules that deny a call, and the reason.
struct Denial(Vec<String>, String);

impl Rules {
    /// Decides for an actor with no history. If [`Decision::history_update`] is empty, that is the
    /// decision for every history.
    pub fn decide(
        &self,
        actor: &Principal,
        call: &Call,
        time: Timestamp,
    ) -> Result<Decision, NeedsBody> {
        self.decide_after(&History::default(), actor, call, time)
    }

    /// Pure. Housekeeping is allowed on a server that the actor could use. An unpinned tool, or
    /// arguments outside its pinned schema, are denied.
    pub fn decide_after(
        &self,
        history: &History,
        actor: &Principal,
        call: &Call,
        time: Timestamp,
    ) -> Result<Decision, NeedsBody> {
        if let Call::Mcp(McpCall { action: McpAction::Housekeeping, server, .. }) = call {
            return Ok(self.decide_housekeeping(actor, server));
        }
        let buffers = Buffers::default();
        let mut facts = self.facts(Question { actor, call, time, history }, &buffers);
        let tally = self.check_form(actor, call).and_then(|()| self.tally(&mut facts));
        let effect = facts.effect.clone().unwrap_or(Effect::Irreversible);
        let history_update =
            HistoryUpdate { consulted: facts.consulted, ..HistoryUpdate::default() };
        let tally = match tally {
            Ok(tally) => tally,
            Err(Denial(rules, reason)) => {
                return Ok(Decision {
                    rules,
                    reason,
                    history_update,
                    ..Decision::new(Verdict::Deny, effect)
                });
            }
        };
        // A body that is still streaming could carry what the actor reads after this decision.
        let needs_whole = !tally.holds.is_empty() || facts.read_labels;
        let streaming = matches!(call, Call::Http(http) if matches!(http.body, Body::Streamed(_)));
        if streaming && (tally.pending || facts.effect.is_err() || needs_whole) {
            return Err(NeedsBody);
        }
        if tally.pending {
            let reason = "The request ends before all that the rules read.".into();
            return Ok(Decision { reason, history_update, ..Decision::new(Verdict::Deny, effect) });
        }
        Ok(tally.decision(effect, history_update))
    }

    fn decide_housekeeping(&self, actor: &Principal, server: &str) -> Decision {
        if self.could_use(actor, server) {
            return Decision::new(Verdict::Allow, Effect::Read);
        }
        let reason = reasons::unusable_server(actor, server);
        Decision { reason, ..Decision::new(Verdict::Deny, Effect::Read) }
    }

    /// Whether any action at all could be allowed or held on this server.
    pub fn could_use(&self, actor: &Principal, server: &str) -> bool {
        let pinned = self.tools.0.get(server).into_iter().flat_map(|pinned| pinned.tools.keys());
        let tools = pinned.map(|name| McpAction::Tool { name: name.clone() });
        // An empty URI or name stands for any.
        let others = [
            McpAction::ReadResource { uri: String::new() },
            McpAction::SubscribeResource { uri: String::new() },
            McpAction::GetPrompt { name: String::new() },
            McpAction::Complete { name: String::new() },
            McpAction::Sample,
            McpAction::Elicit,
            McpAction::ListRoots,
        ];
        tools.chain(others).any(|action| self.could_permit(actor, server, &action))
    }

    /// Whether some arguments could get this action allowed or held, for filtering lists.
    pub fn could_permit(&self, actor: &Principal, server: &str, action: &McpAction) -> bool {
        match action {
            McpAction::Housekeeping => return self.could_use(actor, server),
            McpAction::Tool { name } if self.tools.get(server, name).is_none() => return false,
            _ => {}
        }
        let call = Call::Mcp(McpCall {
            server: server.to_owned(),
            method: String::new(),
            action: action.clone(),
            params: RawValue::NULL.to_owned(),
            findings: BTreeSet::new(),
        });
        let (history, buffers) = (History::default(), Buffers::default());
        let question =
            Question { actor, call: &call, time: Timestamp::UNIX_EPOCH, history: &history };
        let mut facts = self.facts(question, &buffers);
        facts.hypothetical = true;
        self.tally(&mut facts).is_ok()
    }

    /// The facts of a call, with its effect settled.
    pub(super) fn facts<'a, 'c>(
        &'a self,
        question: Question<'c>,
        buffers: &'a Buffers<'c>,
    ) -> Facts<'a, 'c> {
        let mut facts = Facts::new(self, question, buffers);
        let Call::Mcp(mcp) = question.call else {
            self.effects.classify(&mut facts);
            return facts;
        };
        let tool = self.tools.of(question.call);
        facts.addressed_by = Ok(tool.iter().flat_map(|tool| &tool.destinations).collect());
        facts.effect = Ok(match mcp.action {
            McpAction::Tool { .. } => tool.map_or(Effect::Irreversible, |tool| tool.effect),
            McpAction::Sample | McpAction::Elicit => Effect::Write,
            _ => Effect::Read,
        });
        facts
    }

    /// Refuses what no rule could be trusted to judge.
    fn check_form(&self, actor: &Principal, call: &Call) -> Result<(), Denial> {
        let refuse = |reason| Err(Denial(Vec::new(), reason));
        match call {
            // `delete` is DELETE to some servers, and `tunnel` would pass for another action.
            Call::Http(http) if http.method.as_str().contains(|c: char| c.is_ascii_lowercase()) => {
                refuse("An HTTP method must be written in capitals.".into())
            }
            Call::Mcp(mcp @ McpCall { action: McpAction::Tool { .. }, .. }) => {
                match self.tools.of(call).map(|tool| tool.check(mcp)) {
                    None => refuse(format!(
                        "The tool is not pinned. The operator reviews and pins tools with \
                         `tollhouse tools pin {}`.",
                        mcp.server
                    )),
                    // The schema of a tool that the agent may not use is none of its business.
                    Some(Err(reason)) if self.could_permit(actor, &mcp.server, &mcp.action) => {
                        refuse(reason)
                    }
                    Some(Err(_)) => refuse(reasons::no_permit(actor, call, &[])),
                    Some(Ok(())) => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn tally<'a>(&'a self, facts: &mut Facts<'a, '_>) -> Result<Tally<'a>, Denial> {
        let rules: Vec<_> = self.applying(facts.question.actor, facts.question.call).collect();
        let mut tally = Tally::default();
        tally.add_forbids(&rules, facts)?;
        tally.add_labels(&rules, facts);
        loop {
            tally.add_permit(&rules, facts)?;
            let too_many = |_| Denial(Vec::new(), reasons::TOO_MANY_READINGS.into());
            if !facts.next_reading().map_err(too_many)? {
                return Ok(tally);
            }
        }
    }
}

impl<'a> Tally<'a> {
    fn add_forbids(&mut self, rules: &[&'a Rule], facts: &mut Facts<'a, '_>) -> Result<(), Denial> {
        let mut denying = Vec::new();
        for rule in rules {
            let Role::Forbid { approval, .. } = &rule.role else { continue };
            let cause = match self.fires(rule, facts) {
                Ok(None) => continue,
                Ok(Some(cause)) => cause,
                Err(Unknown::Failed(why)) => Cause::Failed(why),
                Err(Unknown::Pending) => {
                    self.pending = true;
                    continue;
                }
            };
            if approval.is_none() {
                denying.push((*rule, cause));
            } else {
                self.holds.push((rule, cause));
            }
        }
        if denying.is_empty() {
            return Ok(());
        }
        // Mending a field is no use while another rule plainly forbids the call.
        denying.sort_by_key(|(_, cause)| matches!(cause, Cause::Failed(_)));
        let ids = denying.iter().map(|(rule, _)| rule.id.clone()).collect();
        Err(Denial(ids, reasons::because(&denying)))
    }

    /// Whether a forbid stands in the way. One with a budget does so only beyond it.
    fn fires(&mut self, rule: &'a Rule, facts: &mut Facts<'a, '_>) -> Known<Option<Cause>> {
        let matched = facts.ever_holds(&rule.condition);
        let Some(budget) = rule.budget().filter(|_| matched != Ok(false)) else {
            return Ok(matched?.then_some(Cause::Matched));
        };
        if facts.hypothetical || matched == Err(Unknown::Pending) {
            return Err(Unknown::Pending);
        }
        let read = match &budget.measure {
            Measure::Calls => Ok(1),
            Measure::Bytes => Ok(0),
            Measure::Sum(field) => facts.total(field),
        };
        if read == Err(Unknown::Pending) {
            return Err(Unknown::Pending);
        }
        // What cannot be read may be of any size, so approving it uses the budget up.
        let amount = read.clone().unwrap_or(budget.limit + 1);
        facts.consulted = true;
        let spent = facts.question.history.spent.get(&rule.id).copied().unwrap_or_default();
        let exceeded = budget.is_exceeded(spent, amount);
        self.charges.push(Charge { budget: budget.clone(), amount, excused: exceeded });
        matched?;
        read?;
        Ok(exceeded.then(|| Cause::OverBudget(budget.describe(spent))))
    }

    /// A label is given even by a rule that fails, or a malformed call could dodge it.
    fn add_labels(&mut self, rules: &[&'a Rule], facts: &mut Facts<'a, '_>) {
        for rule in rules {
            let Role::Permit { label: Some(label) } = &rule.role else { continue };
            match facts.ever_holds(&rule.condition) {
                Ok(false) => {}
                Err(Unknown::Pending) => self.pending = true,
                Ok(true) | Err(Unknown::Failed(_)) => drop(self.labels.insert(label.clone())),
            }
        }
    }

    /// Finds the first permit for the present reading. Each reading needs one.
    fn add_permit(&mut self, rules: &[&'a Rule], facts: &mut Facts<'a, '_>) -> Result<(), Denial> {
        let (mut undecided, mut missed) = (false, Vec::new());
        for rule in rules.iter().filter(|rule| matches!(rule.role, Role::Permit { .. })) {
            match facts.holds(&rule.condition) {
                Ok(true) => {
                    if !self.permits.iter().any(|known| known.id == rule.id) {
                        self.permits.push(rule);
                    }
                    return Ok(());
                }
                Ok(false) => missed.push((*rule, None)),
                Err(Unknown::Failed(why)) => missed.push((*rule, Some(why))),
                Err(Unknown::Pending) => undecided = true,
            }
        }
        self.pending |= undecided;
        let Question { actor, call, .. } = facts.question;
        if undecided {
            Ok(())
        } else {
            Err(Denial(Vec::new(), reasons::no_permit(actor, call, &missed)))
        }
    }

    fn decision(self, effect: Effect, history_update: HistoryUpdate) -> Decision {
        let history_update =
            HistoryUpdate { labels: self.labels, charges: self.charges, ..history_update };
        if self.holds.is_empty() {
            let rules = self.permits.iter().map(|rule| rule.id.clone()).collect();
            return Decision { rules, history_update, ..Decision::new(Verdict::Allow, effect) };
        }
        let needs = self.holds.iter().filter_map(|(rule, _)| match &rule.role {
            Role::Forbid { approval, .. } => approval.clone(),
            Role::Permit { .. } => None,
        });
        Decision {
            rules: self.holds.iter().map(|(rule, _)| rule.id.clone()).collect(),
            reason: reasons::because(&self.holds),
            needs: needs.collect(),
            history_update,
            ..Decision::new(Verdict::Hold, effect)
        }
    }
}
