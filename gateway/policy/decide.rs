//! The pure function from a call to its verdict.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::facts::{Buffers, Facts, Flow, PolicyRequest};
use super::history::HistoryUpdate;
use super::reasons;
use super::rule::{Role, Source};
use super::tally::{Denial, Tally};
use super::{Decision, NeedsBody, Rules};
use crate::model::call::overrides::BadOverride;
use crate::model::call::{Alias, AliasCause};
use crate::model::flow::{Audience, ResultKind};
use crate::model::{Call, Effect, History, McpAction, McpCall, Principal, Verdict};

/// The call itself, or one of its aliases.
struct Variant<'a, 'c> {
    facts: Facts<'a, 'c>,
    alias: Option<AliasCause>,
}

impl Variant<'_, '_> {
    /// Whether the agent asked for this method, or may have. It then needs a permit.
    fn is_named(&self) -> bool {
        !matches!(self.alias, Some(AliasCause::Upgrade | AliasCause::Unredacted))
    }

    fn effect(&self) -> Effect {
        self.facts.effect.clone().unwrap_or(Effect::Irreversible)
    }
}

fn is_on_web(uri: &str) -> bool {
    // URL parsers drop tabs and line breaks.
    let uri = uri.to_ascii_lowercase().replace(char::is_control, "");
    ["http:", "https:", "ftp:", "ftps:", "ws:", "wss:", "git:", "ssh:", "s3:", "gs:", "smb:"]
        .iter()
        .any(|scheme| {
            uri.split(|c: char| !c.is_ascii_alphanumeric() && c != ':')
                .any(|word| word.starts_with(scheme))
        })
}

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
    /// arguments outside its pinned schema, are denied. A call must also pass the rules for each of
    /// its aliases.
    pub fn decide_after(
        &self,
        history: &History,
        actor: &Principal,
        call: &Call,
        time: Timestamp,
    ) -> Result<Decision, NeedsBody> {
        if call.is_housekeeping() {
            return Ok(self.decide_housekeeping(actor, call.resource()));
        }
        let aliases = match self.aliases(call) {
            Ok(aliases) => aliases,
            Err(BadOverride::NeedsBody) => return Err(NeedsBody),
            Err(bad) => {
                let denial = Denial::new(bad.to_string());
                return Ok(denial.decision(Effect::Irreversible, HistoryUpdate::default()));
            }
        };
        let question = PolicyRequest { actor, call, time, history };
        let buffers = Buffers::default();
        let own = Variant { facts: self.facts(question, &buffers), alias: None };
        if aliases.is_empty() {
            return self.decide_variants(question, &mut [own]);
        }
        let alias_buffers: Vec<_> = aliases.iter().map(|_| Buffers::default()).collect();
        let others =
            aliases.iter().zip(&alias_buffers).map(|(Alias { call, cause, .. }, buffers)| {
                Variant {
                    facts: self.facts(PolicyRequest { call, ..question }, buffers),
                    alias: Some(*cause),
                }
            });
        let mut variants: Vec<_> = [own].into_iter().chain(others).collect();
        self.decide_variants(question, &mut variants)
    }

    fn decide_variants<'a>(
        &'a self,
        PolicyRequest { actor, call, history, .. }: PolicyRequest,
        variants: &mut [Variant<'a, '_>],
    ) -> Result<Decision, NeedsBody> {
        let effect = variants.iter().map(Variant::effect).max().unwrap_or(Effect::Irreversible);
        let effect_is_pending = variants.iter().any(|variant| variant.facts.effect.is_err());
        let tally = self.check_form(actor, call).and_then(|()| self.tally(variants));
        let consulted = variants.iter().any(|variant| variant.facts.consulted);
        let untraced =
            variants.iter().flat_map(|variant| &variant.facts.untraced).cloned().collect();
        let mut history_update = HistoryUpdate { consulted, untraced, ..HistoryUpdate::default() };
        let mut tally = match tally {
            Ok(tally) => tally,
            Err(denial) => return Ok(denial.decision(effect, history_update)),
        };
        // A body that is still streaming could carry what the actor reads after this decision.
        let read_labels = variants.iter().any(|variant| variant.facts.read_labels);
        if call.is_streamed()
            && (tally.pending || effect_is_pending || tally.has_holds() || read_labels)
        {
            return Err(NeedsBody);
        }
        if tally.pending {
            let denial = Denial::new("The request ends before all that the rules read.");
            return Ok(denial.decision(effect, history_update));
        }
        if tally.has_grantable_holds() {
            history_update.consulted = true;
            history_update.grants = tally.lift(&self.covering(history, actor, call));
        }
        let mut decision = tally.decision(effect, history_update);
        let is_suspected = |variant: &Variant| variant.alias == Some(AliasCause::UnreadableBody);
        if decision.verdict == Verdict::Hold && variants.iter().any(is_suspected) {
            decision.reason.push_str(reasons::UNREADABLE_BODY);
        }
        Ok(decision)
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
        let history = History::default();
        let buffers = Buffers::default();
        let question =
            PolicyRequest { actor, call: &call, time: Timestamp::UNIX_EPOCH, history: &history };
        let mut facts = self.facts(question, &buffers);
        facts.hypothetical = true;
        self.tally(&mut [Variant { facts, alias: None }]).is_ok()
    }

    /// The facts of a call, with its effect settled.
    pub(super) fn facts<'a, 'c>(
        &'a self,
        question: PolicyRequest<'c>,
        buffers: &'a Buffers<'c>,
    ) -> Facts<'a, 'c> {
        let mut facts = Facts::new(self, question, buffers);
        let Some(mcp) = question.call.as_mcp() else {
            self.effects.classify(&mut facts);
            return facts;
        };
        let tool = self.tools.of(question.call);
        facts.flow = Ok(match tool {
            Some(tool) => {
                let has_undeclared = tool.has_undeclared(mcp);
                let widest =
                    if tool.effect == Effect::Read { Audience::Addressed } else { Audience::Open };
                Flow {
                    destinations: tool.destinations.iter().collect(),
                    changes: tool.changes.iter().collect(),
                    audience: if has_undeclared {
                        widest.max(tool.audience)
                    } else {
                        tool.audience
                    },
                    result: tool.result.clone(),
                    has_default_result: false,
                    has_undeclared,
                }
            }
            // A server may fetch a resource's URI.
            None => Flow {
                audience: if mcp.action.uri().is_some_and(is_on_web) {
                    Audience::Addressed
                } else {
                    Audience::Own
                },
                result: ResultKind::ALL.into(),
                ..Flow::default()
            },
        });
        facts.effect = Ok(match mcp.action {
            McpAction::Tool { .. } => tool.map_or(Effect::Irreversible, |tool| tool.effect),
            McpAction::Sample | McpAction::Elicit => Effect::Write,
            _ => Effect::Read,
        });
        facts
    }

    /// Refuses what no rule could be trusted to judge.
    fn check_form(&self, actor: &Principal, call: &Call) -> Result<(), Denial> {
        let refuse = |reason: String| Err(Denial::new(reason));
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
                        Err(Denial::slip(reason))
                    }
                    Some(Err(_)) => refuse(reasons::no_permit(actor, call, &[])),
                    Some(Ok(())) => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn tally<'a>(&'a self, variants: &mut [Variant<'a, '_>]) -> Result<Tally<'a>, Denial> {
        let named = variants.iter().filter(|variant| variant.is_named());
        let strictest = named.filter_map(|variant| variant.facts.effect.clone().ok()).max();
        let mut tally = Tally::default();
        for variant in variants {
            self.tally_variant(&mut tally, variant, strictest).map_err(|mut denial| {
                let call = variant.facts.question.call;
                denial.reason.extend(variant.alias.map(|cause| reasons::alias(cause, call)));
                denial
            })?;
        }
        Ok(tally)
    }

    /// `strictest` is the strictest effect of all the methods that the call names.
    fn tally_variant<'a>(
        &'a self,
        tally: &mut Tally<'a>,
        variant: &mut Variant<'a, '_>,
        strictest: Option<Effect>,
    ) -> Result<(), Denial> {
        let is_named = variant.is_named();
        let stricter = strictest.filter(|strictest| *strictest > variant.effect());
        let facts = &mut variant.facts;
        let mut rules: Vec<_> = self.applying(facts.question.actor, facts.question.call).collect();
        if variant.alias == Some(AliasCause::Unredacted) {
            rules.retain(|rule| {
                matches!(rule.role, Role::Forbid { approval: None, budget: None, .. })
                    && rule.reads(Source::Findings)
            });
        }
        tally.add_forbids(&rules, facts)?;
        tally.add_labels(&rules, facts);
        if self.tracks_results && !facts.hypothetical {
            tally.add_result_labels(facts);
        }
        if !is_named {
            return Ok(());
        }
        tally.add_permits(&rules, facts)?;
        if let Some(stricter) = stricter {
            facts.assume_effect(stricter);
            tally.add_forbids(&rules, facts)?;
        }
        Ok(())
    }
}
