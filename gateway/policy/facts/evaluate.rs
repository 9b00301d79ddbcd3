//! Evaluates a condition against one reading of a call.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use cedar_policy_core::ast::{
    Context, Eid, Entity, EntityType, EntityUID, EntityUIDEntry, Literal, Request, Value, ValueKind,
};
use cedar_policy_core::entities::{Entities, NoEntitiesSchema, TCComputation};
use cedar_policy_core::evaluator::Evaluator;
use cedar_policy_core::extensions::Extensions;

use super::{Facts, Known, PolicyRequest, Unknown, failed};
use crate::model::Effect;
use crate::model::{Host, Principal};
use crate::policy::pattern::NEAR_MISS;
use crate::policy::rule::{Condition, Input, Shape, Source, Test, Type, action_groups};

/// The principal, action and resource, with the groups and domains that they are in.
pub struct RequestEntities {
    uids: [EntityUIDEntry; 3],
    entities: Entities,
}

static NO_ENTITIES: LazyLock<RequestEntities> = LazyLock::new(|| RequestEntities {
    uids: [(); 3].map(|()| EntityUIDEntry::unknown()),
    entities: Entities::new(),
});

#[expect(clippy::expect_used, reason = "the names are identifiers")]
fn uid(ty: &'static str, id: &str) -> EntityUID {
    static TYPES: LazyLock<HashMap<&str, EntityType>> = LazyLock::new(|| {
        let names = ["Agent", "Group", "Action", "Host", "Domain", "Server", "Effect"];
        names.into_iter().filter_map(|name| Some((name, name.parse().ok()?))).collect()
    });
    EntityUID::from_components(TYPES.get(ty).expect("a listed type").clone(), Eid::new(id), None)
}

pub fn effect(effect: Effect) -> Value {
    uid("Effect", effect.as_str()).into()
}

impl RequestEntities {
    fn of(PolicyRequest { actor, call, .. }: PolicyRequest) -> Known<Self> {
        Self::new(actor, &call.action(), call.resource(), call.host())
    }

    /// With no `host`, the resource is an MCP server.
    pub fn new(
        actor: &Principal,
        action: &str,
        resource: &str,
        host: Option<&Host>,
    ) -> Known<Self> {
        let parties: [(_, HashSet<_>); 3] = [
            (uid("Agent", &actor.agent), actor.groups.iter().map(|g| uid("Group", g)).collect()),
            (
                uid("Action", action),
                action_groups(action).iter().map(|g| uid("Action", g)).collect(),
            ),
            (
                uid(if host.is_some() { "Host" } else { "Server" }, resource),
                host.iter().flat_map(|host| host.domains()).map(|d| uid("Domain", d)).collect(),
            ),
        ];
        let uids = parties.each_ref().map(|(uid, _)| EntityUIDEntry::known(uid.clone(), None));
        let entities = parties.map(|(uid, parents)| {
            Entity::new_with_attr_partial_value(uid, [], HashSet::new(), parents, [])
        });
        let closed = TCComputation::AssumeAlreadyComputed;
        let entities = Entities::from_entities(
            entities,
            None::<&NoEntitiesSchema>,
            closed,
            Extensions::none(),
        );
        Ok(Self { uids, entities: entities.map_err(|_| failed("principal", "cannot be built"))? })
    }

    pub fn evaluate(&self, test: &Test, context: Context) -> Option<bool> {
        let [principal, action, resource] = self.uids.clone();
        let request = Request::new_unchecked(principal, action, resource, Some(context));
        let evaluator = Evaluator::new(request, &self.entities, Extensions::all_available());
        match evaluator.interpret(&test.expr, &HashMap::new()).ok()?.value {
            ValueKind::Lit(Literal::Bool(truth)) => Some(truth),
            _ => None,
        }
    }

    /// What a condition is for these alone. It is pending where that depends on the call.
    pub fn settle(&self, condition: &Condition) -> Known<bool> {
        match condition {
            Condition::All(parts) => all_of(parts.iter().map(|part| self.settle(part))),
            Condition::Any(parts) => any_of(parts.iter().map(|part| self.settle(part))),
            Condition::Not(inner) => self.settle(inner).map(|truth| !truth),
            Condition::If(parts) => {
                let [test, then, otherwise] = &**parts;
                self.settle(if self.settle(test)? { then } else { otherwise })
            }
            Condition::Test(test) if test.inputs.is_empty() => {
                self.evaluate(test, Context::empty()).ok_or(Unknown::Pending)
            }
            Condition::Test(_) | Condition::Has(_) => Err(Unknown::Pending),
        }
    }
}

impl<'a, 'c: 'a> Facts<'a, 'c> {
    pub fn holds(&mut self, condition: &'a Condition) -> Known<bool> {
        match condition {
            Condition::All(parts) => all_of(parts.iter().map(|part| self.holds(part))),
            Condition::Any(parts) => any_of(parts.iter().map(|part| self.holds(part))),
            Condition::Not(inner) => self.holds(inner).map(|truth| !truth),
            Condition::If(parts) => {
                let [test, then, otherwise] = &**parts;
                match self.holds(test) {
                    Ok(true) => self.holds(then),
                    Ok(false) => self.holds(otherwise),
                    Err(unknown) => match (self.holds(then), self.holds(otherwise)) {
                        (Ok(one), Ok(other)) if one == other => Ok(one),
                        (Err(Unknown::Pending), _) | (_, Err(Unknown::Pending)) => {
                            Err(Unknown::Pending)
                        }
                        _ => Err(unknown),
                    },
                }
            }
            Condition::Has(field) => self.has(field),
            Condition::Test(test) => self.passes(test),
        }
    }

    /// Whether it holds in any reading. Only the lists and fractions that it reads are stepped
    /// through, so the loops of different rules do not multiply.
    pub fn ever_holds(&mut self, condition: &'a Condition) -> Known<bool> {
        if let Condition::Any(parts) = condition {
            return any_of(parts.iter().map(|part| self.ever_holds(part)));
        }
        let mut truth = self.holds(condition);
        while truth != Ok(true) {
            match self.next_reading() {
                Ok(true) => truth = any_of([truth, self.holds(condition)].into_iter()),
                Ok(false) => return truth,
                Err(_) => {
                    truth = Err(Unknown::Failed("it would have to check too many elements".into()));
                    break;
                }
            }
        }
        self.restart_readings();
        truth
    }

    /// A test that the path misses only by its spelling fails, so `/Admin/` cannot dodge `/admin`.
    fn passes(&mut self, test: &'a Test) -> Known<bool> {
        let passes = self.evaluate(test, None)?;
        if !passes && test.inputs.iter().any(Input::is_path) {
            for other in self.other_paths() {
                if self.evaluate(test, Some(other))? {
                    return Err(failed("path", NEAR_MISS));
                }
            }
            if let Some(lenient) = &test.lenient
                && self.evaluate(lenient, self.other_paths().first().map(String::as_str))?
            {
                return Err(failed("path", NEAR_MISS));
            }
        }
        Ok(passes)
    }

    fn evaluate(&mut self, test: &'a Test, other_path: Option<&str>) -> Known<bool> {
        let mut inputs = BTreeMap::new();
        for input in &test.inputs {
            let replaced = other_path.filter(|_| input.is_path()).map(Value::from);
            let Some(value) = replaced.or(self.input(input)?) else { continue };
            if let (Some(test), ValueKind::Lit(Literal::String(text))) =
                (&test.of_text, value.value_kind())
            {
                return Ok(test.passes(text));
            }
            inputs.insert(input.key.as_str().into(), value);
        }
        let parties = match (test.uses_entities, &mut self.entities) {
            (false, _) => &*NO_ENTITIES,
            (true, Some(parties)) => parties,
            (true, empty) => empty.insert(RequestEntities::of(self.question)?),
        };
        match parties.evaluate(test, Context::Value(Arc::new(inputs))) {
            Some(truth) => Ok(truth),
            // Cedar's message would quote the agent's values.
            None => Err(match test.inputs.first() {
                Some(input) => failed(&input.field, "is too large for the rule's arithmetic"),
                None => Unknown::Failed("its arithmetic overflows".into()),
            }),
        }
    }

    fn input(&mut self, Input { field, ty, shape, .. }: &'a Input) -> Known<Option<Value>> {
        if *ty == Type::Any {
            return Ok(Some(self.has(field)?.into()));
        }
        let Some(value) = self.value(field, ty)? else { return Ok(None) };
        let fits = |value: &Value| match value.value_kind() {
            ValueKind::Lit(Literal::String(text)) => shape.fits(text),
            _ => true,
        };
        let (size, fit) = match value.value_kind() {
            // A call that has no path matches no path pattern, and that is no failure.
            ValueKind::Lit(Literal::String(text))
                if text.is_empty() && field.source == Source::Path =>
            {
                (0, true)
            }
            ValueKind::Lit(Literal::String(text)) => (text.len(), shape.fits(text)),
            ValueKind::Set(set) => {
                (set.len() * 64, matches!(shape, Shape::Free) || set.iter().all(fits))
            }
            _ => (0, true),
        };
        self.readings.charge(size);
        if fit { Ok(Some(value)) } else { Err(failed(field, shape.demand())) }
    }
}

/// False if any part is, even beside parts that are unknown.
fn all_of(parts: impl Iterator<Item = Known<bool>>) -> Known<bool> {
    let not = |truth: Known<bool>| truth.map(|truth| !truth);
    not(any_of(parts.map(not)))
}

/// True if any part is, even beside parts that are unknown.
fn any_of(parts: impl Iterator<Item = Known<bool>>) -> Known<bool> {
    let mut result = Ok(false);
    for part in parts {
        match part {
            Ok(true) => return Ok(true),
            // What is still to come may yet settle it.
            Err(unknown) if result.is_ok() || unknown == Unknown::Pending => result = Err(unknown),
            _ => {}
        }
    }
    result
}

impl Input {
    fn is_path(&self) -> bool {
        self.field.source == Source::Path && self.ty == Type::String
    }
}
