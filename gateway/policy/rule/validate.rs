//! Cedar's strict validation, of each rule against a schema made for it.
//!
//! One schema for all would make each rule's check grow with the number of tools.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};

use cedar_policy_core::ast::{
    ActionConstraint, ExprKind, Literal, PrincipalConstraint, ResourceConstraint, Template, Var,
};
use cedar_policy_core::extensions::Extensions;
use cedar_policy_core::validator::typecheck::Typechecker;
use cedar_policy_core::validator::{ValidationMode, ValidationWarning, ValidatorSchema};

use super::infer::common;
use super::schema::{self, Fields};
use super::{Field, Kind, Resource, Rule, RuleError, Scope, Source, Type};

const REMEDY: &str = "Test an optional field with `has` before reading it. For an attribute that \
    only some calls have, narrow the rule, as with `action in Action::\"http\"`.";

/// Schemas take far longer to build than to use, and most rules can share one.
const SCHEMAS_KEPT: usize = 256;

type Actions = BTreeSet<(String, Kind)>;

#[derive(Default)]
pub struct Validator {
    schemas: HashMap<(Actions, Fields), ValidatorSchema>,
}

impl Validator {
    pub(super) fn check(
        &mut self,
        template: &Template,
        scope: &Scope,
        fields: &Fields,
    ) -> Result<(), RuleError> {
        let Some(when) = template.non_scope_constraints_arc() else { return Ok(()) };
        let is_scoped = when.subexpressions().any(|expr| match expr.expr_kind() {
            ExprKind::Var(var) => *var != Var::Context,
            ExprKind::Lit(Literal::EntityUID(uid)) => uid.is_action(),
            _ => false,
        });
        if is_scoped {
            let actions = Kind::ALL.into_iter().map(stand_in).chain(named_actions(template));
            return self.typecheck(template, actions.collect(), fields);
        }
        // Only the kinds of action matter, so rules for different tools share a schema.
        let unscoped = Template::new_shared(
            template.id().clone(),
            template.loc().cloned(),
            Default::default(),
            template.effect(),
            PrincipalConstraint::any(),
            ActionConstraint::any(),
            ResourceConstraint::any(),
            Some(when.clone()),
        );
        self.typecheck(&unscoped, scope.kinds().into_iter().map(stand_in).collect(), fields)
    }

    fn typecheck(
        &mut self,
        template: &Template,
        actions: Actions,
        fields: &Fields,
    ) -> Result<(), RuleError> {
        if self.schemas.len() >= SCHEMAS_KEPT {
            self.schemas.clear();
        }
        let mut open = fields.clone();
        open.retain(|field, _| field.source.is_open());
        let schema = match self.schemas.entry((actions, open)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let (actions, open) = new.key();
                let text =
                    schema::text(open, actions.iter().map(|(id, kind)| (&**id, *kind, open)));
                let built =
                    ValidatorSchema::from_cedarschema_str(&text, Extensions::all_available());
                let unusable = |error| RuleError::new(format!("{error}"), "Use simpler names.");
                new.insert(built.map_err(unusable)?.0)
            }
        };
        let mut errors = HashSet::new();
        let mut warnings = HashSet::new();
        let checker = Typechecker::new(schema, ValidationMode::Strict);
        checker.typecheck_policy(template, &mut errors, &mut warnings);
        let mistakes = errors.iter().map(|error| RuleError::from_cedar(error, REMEDY));
        let order = |mistake: &RuleError| {
            (mistake.span.clone().map(|span| span.start), mistake.message.clone())
        };
        if let Some(first) = mistakes.min_by_key(order) {
            return Err(first);
        }
        if warnings.iter().any(|warning| matches!(warning, ValidationWarning::ImpossiblePolicy(_)))
        {
            return Err(RuleError::new(
                "this rule can never match",
                "Its condition is false for every call in its scope. Correct it or remove it.",
            ));
        }
        Ok(())
    }
}

/// Stands for every action of a kind that the rule does not name.
fn stand_in(kind: Kind) -> (String, Kind) {
    let name = match kind {
        Kind::Http => "any HTTP method",
        Kind::Websocket => "websocket",
        Kind::Tunnel => "tunnel",
        Kind::Tool => "any tool",
        Kind::Resource => "any resource request",
        Kind::Prompt => "any prompt request",
    };
    (name.into(), kind)
}

fn named_actions(template: &Template) -> Actions {
    let mut actions = Actions::new();
    for expr in template.condition_ref().subexpressions() {
        let ExprKind::Lit(Literal::EntityUID(uid)) = expr.expr_kind() else { continue };
        let id: &str = uid.eid().as_ref();
        match (id.strip_suffix("/*"), Kind::of_action(id).as_slice()) {
            _ if !uid.is_action() || id == super::scope::GROUP_HTTP => {}
            (Some(server), _) => drop(actions.insert((format!("{server}/any tool"), Kind::Tool))),
            (None, [kind]) => drop(actions.insert((id.to_owned(), *kind))),
            (None, _) => {}
        }
    }
    actions
}

/// Finds a rule that gives a field another type than an earlier rule for the same calls does.
pub fn check_agreement(rules: &[Rule]) -> Result<(), (&Rule, RuleError)> {
    // Rules that name different hosts or tools never meet, so most are never compared.
    type Readers<'a> = HashMap<Option<&'a str>, Vec<&'a Rule>>;
    let mut readers: HashMap<&Field, HashMap<&Type, Readers>> = HashMap::new();
    for rule in rules {
        let place = place(&rule.scope);
        for (field, ty) in rule.fields.iter().filter(|(field, _)| field.source.is_open()) {
            let everywhere = field.source == Source::Claims;
            let types = readers.entry(field).or_default();
            for (other_type, others) in
                types.iter().filter(|(other, _)| common(ty, other).is_none())
            {
                let near: Vec<_> = match place.filter(|_| !everywhere) {
                    Some(_) => [place, None].iter().filter_map(|key| others.get(key)).collect(),
                    None => others.values().collect(),
                };
                let mut near = near.into_iter().flatten();
                if let Some(other) =
                    near.find(|other| everywhere || other.scope.overlaps(&rule.scope))
                {
                    let message = format!(
                        "`{field}` is read as {ty} here, but as {other_type} at {}:{}",
                        other.file, other.line
                    );
                    let remedy = "Use one type, or narrow the rules to different actions or hosts.";
                    return Err((rule, rule.mistake(message, remedy)));
                }
            }
            types.entry(ty).or_default().entry(place).or_default().push(rule);
        }
    }
    Ok(())
}

/// The one host or tool that a scope is confined to.
fn place(scope: &Scope) -> Option<&str> {
    match (&scope.resource, scope.actions.as_slice()) {
        (Resource::Host(host), _) => Some(host),
        (_, [tool]) if tool.contains('/') && !tool.ends_with("/*") => Some(tool),
        _ => None,
    }
}
