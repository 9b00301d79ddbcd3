//! A rule's condition as two formulas: where it holds, and where it does not. Elsewhere it fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cedar_policy_core::ast::{BinaryOp, Context, Expr, ExprKind, Pattern, UnaryOp, Value, Var};

use super::atoms::{Fact, Slot, Variable};
use super::formula::{FALSE, Formula};
use super::paths::Spelling;
use super::side::Side;
use crate::model::Effect;
use crate::policy::facts::effect_value;
use crate::policy::rule::{Condition, Input, Shape, Source, Test, Type, matching};

#[derive(Clone, Copy)]
pub struct Truth {
    pub yes: Formula,
    pub no: Formula,
}

fn is_principal(expr: &Expr) -> bool {
    matches!(expr.expr_kind(), ExprKind::Var(Var::Principal))
}

fn can_overflow(expr: &Expr) -> bool {
    match expr.expr_kind() {
        ExprKind::BinaryApp { op: BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul, .. }
        | ExprKind::UnaryApp { op: UnaryOp::Neg, .. } => true,
        ExprKind::ExtensionFunctionApp { fn_name, .. } => {
            ["offset", "durationSince", "toDate"].contains(&&*fn_name.to_string())
        }
        _ => false,
    }
}

impl Side<'_> {
    pub fn unless(&self, fails: Formula, passes: Formula) -> Truth {
        Truth { yes: self.formulas.all([!fails, passes]), no: self.formulas.all([!fails, !passes]) }
    }

    pub fn truth(&self, condition: &Condition, reading: usize) -> Truth {
        let f = self.formulas;
        let each = |parts: &[Condition]| -> (Vec<_>, Vec<_>) {
            parts.iter().map(|part| self.truth(part, reading)).map(|it| (it.yes, it.no)).unzip()
        };
        match condition {
            Condition::All(parts) => {
                let (yes, no) = each(parts);
                Truth { yes: f.all(yes), no: f.any(no) }
            }
            Condition::Any(parts) => {
                let (yes, no) = each(parts);
                Truth { yes: f.any(yes), no: f.all(no) }
            }
            Condition::Not(inner) => {
                let Truth { yes, no } = self.truth(inner, reading);
                Truth { yes: no, no: yes }
            }
            Condition::If(parts) => {
                let [test, then, otherwise] = parts.each_ref().map(|it| self.truth(it, reading));
                let chosen = |one, other| {
                    f.any([[test.yes, one], [test.no, other], [one, other]].map(|both| f.all(both)))
                };
                Truth { yes: chosen(then.yes, otherwise.yes), no: chosen(then.no, otherwise.no) }
            }
            Condition::Has(field) => {
                let slot = Slot::new(field, reading);
                // The context always has these, even where they cannot be read.
                let is_given = field.steps.is_empty()
                    && (field.source.is_open() || field.source == Source::HasCardNumber);
                match is_given {
                    true => self.unless(FALSE, true.into()),
                    false => self.unless(self.is_unreadable(&slot), self.is_present(&slot)),
                }
            }
            Condition::Test(test) => {
                self.of_test(test, reading).unwrap_or_else(|| self.unknown(test, reading))
            }
        }
    }

    /// `None` for a test that has no formula.
    fn of_test(&self, test: &Test, reading: usize) -> Option<Truth> {
        if test.expr.subexpressions().any(is_principal) {
            return Some(self.unless(FALSE, self.of_principal(test)?));
        }
        let input = match test.inputs.as_slice() {
            [] => return Some(self.given(test, None)),
            [input] if input.ty != Type::Any => input,
            _ => return self.of_values(test, reading),
        };
        match (input.field.source, input.field.steps.first().map(String::as_str)) {
            (Source::Effect, _) => {
                let each = [Effect::Read, Effect::Write, Effect::Irreversible]
                    .map(|it| (self.has_effect(it), self.given(test, Some(effect_value(it)))));
                Some(self.by_cases(&each))
            }
            (Source::Path, _) if self.target.call.as_http().is_none() => {
                Some(self.given(test, Some("".into())))
            }
            (Source::Path, _) => self.of_path(test, input),
            (Source::Operation, _) => {
                let operations = self.operations();
                let patterns = test.patterns()?;
                let names = patterns.iter().flat_map(|it| matching(it, &operations.names));
                let passes = self.formulas.any(names.map(|name| operations.is(name)));
                Some(self.unless(operations.fails, passes))
            }
            (Source::Git, Some("operation")) => {
                let (patterns, names) = (test.patterns()?, BTreeSet::from(["fetch", "push"]));
                let names = patterns.iter().flat_map(|it| matching(it, &names));
                let is_push = self.is_git_push();
                let passes = names.map(|name| if name == "push" { is_push } else { !is_push });
                Some(self.unless(self.fails(input, reading, None), self.formulas.any(passes)))
            }
            (source, _) if Source::DESTINATIONS.contains(&source) => {
                self.of_destinations(test, source)
            }
            _ => self.of_values(test, reading),
        }
    }

    /// Cedar's own answer, for a test with at most one input.
    fn given(&self, test: &Test, value: Option<Value>) -> Truth {
        let inputs = test.inputs.iter().map(|input| input.key.as_str().into()).zip(value);
        let context = Context::Value(Arc::new(BTreeMap::from_iter(inputs)));
        let truth = self.target.entities.evaluate(test, context);
        self.unless(truth.is_none().into(), (truth == Some(true)).into())
    }

    /// Exactly one of the cases holds.
    fn by_cases(&self, cases: &[(Formula, Truth)]) -> Truth {
        let f = self.formulas;
        let yes = f.any(cases.iter().map(|(case, truth)| f.all([*case, truth.yes])));
        let no = f.any(cases.iter().map(|(case, truth)| f.all([*case, truth.no])));
        let never_fails = cases.iter().all(|(_, truth)| truth.yes == !truth.no);
        Truth { yes, no: if never_fails { !yes } else { no } }
    }

    pub fn is_agent(&self, name: &str) -> Formula {
        let number = self.atoms.number(Variable::Agent);
        self.atoms.test(
            format!("context.v{number} == {}", Expr::<()>::val(name)),
            vec![number],
            None,
        )
    }

    fn of_principal(&self, test: &Test) -> Option<Formula> {
        let (op, other) = match test.expr.expr_kind() {
            ExprKind::Is { expr, .. } if is_principal(expr) => {
                return Some(self.given(test, None).yes);
            }
            ExprKind::BinaryApp { op, arg1, arg2 } if is_principal(arg1) => (op, arg2),
            ExprKind::BinaryApp { op, arg1, arg2 } if is_principal(arg2) && *op != BinaryOp::In => {
                (op, arg1)
            }
            _ => return None,
        };
        let is_fixed = |it: &Expr| matches!(it.expr_kind(), ExprKind::Lit(_) | ExprKind::Set(_));
        let named = test.entities().map(|(ty, id)| match ty.as_str() {
            "Agent" => self.is_agent(&id),
            "Group" if *op == BinaryOp::In => self.atoms.fact(Fact::InGroup(id)),
            _ => FALSE,
        });
        other.subexpressions().all(is_fixed).then(|| self.formulas.any(named))
    }

    fn of_path(&self, test: &Test, input: &Input) -> Option<Truth> {
        let f = self.formulas;
        let matches = |spelling, patterns: &[Pattern]| {
            f.any(patterns.iter().map(|pattern| self.paths.of_cedar(spelling, pattern)))
        };
        let patterns = test.patterns()?;
        let lenient = test.lenient.as_ref().and_then(|it| it.patterns()).unwrap_or_default();
        let passes = matches(Spelling::AsSent, &patterns);
        let nearly = f.any([
            matches(Spelling::Plain, &patterns),
            matches(Spelling::Plainest, &[patterns, lenient].concat()),
        ]);
        // A path with a dot segment is refused before policy.
        let misfits = match input.shape {
            Shape::Path | Shape::PathIfAbsolute => self.paths.like("*//*"),
            _ => FALSE,
        };
        Some(Truth { yes: f.all([!misfits, passes]), no: f.all([!misfits, !passes, !nearly]) })
    }

    fn of_destinations(&self, test: &Test, source: Source) -> Option<Truth> {
        let set = self.destinations(source);
        if matches!(test.expr.expr_kind(), ExprKind::UnaryApp { op: UnaryOp::IsEmpty, arg }
            if matches!(arg.expr_kind(), ExprKind::GetAttr { .. }))
        {
            return Some(self.unless(set.fails, !set.has_any));
        }
        let if_empty = self.given(test, Some(Value::empty_set(None))).yes;
        let otherwise = self.atom(test, [Variable::Destinations(set.has_any)])?;
        let is_plain = test.inputs.iter().all(|input| matches!(input.shape, Shape::Free));
        is_plain
            .then(|| self.unless(set.fails, self.formulas.either(set.has_any, otherwise, if_empty)))
    }

    fn of_values(&self, test: &Test, reading: usize) -> Option<Truth> {
        let is_derived = |input: &Input| {
            let source = input.field.source;
            input.ty == Type::Any
                || [Source::Effect, Source::Path, Source::Operation].contains(&source)
                || Source::DESTINATIONS.contains(&source)
        };
        // These may leave an input unread, which then need not be there.
        let branches = |expr: &Expr| {
            matches!(
                expr.expr_kind(),
                ExprKind::If { .. } | ExprKind::And { .. } | ExprKind::Or { .. }
            )
        };
        if test.inputs.iter().any(is_derived) || test.expr.subexpressions().any(branches) {
            return None;
        }
        let variables = Vec::from_iter(test.inputs.iter().map(|it| self.variable(it, reading)));
        let passes = self.atom(test, variables.iter().cloned())?;
        let alone = test.patterns().map(|_| passes);
        let fails = test.inputs.iter().map(|input| self.fails(input, reading, alone));
        Some(self.unless(self.formulas.any(fails.chain(self.overflow(test, &variables))), passes))
    }

    /// The test as it is, with these for its inputs.
    fn atom(&self, test: &Test, variables: impl IntoIterator<Item = Variable>) -> Option<Formula> {
        let variables = Vec::from_iter(variables);
        let numbers = Vec::from_iter(variables.iter().map(|it| self.atoms.number(it.clone())));
        let cedar = self.renamed(&test.expr, test, &variables);
        let has_entities = test.uses_entities || test.entities().next().is_some();
        (!has_entities).then(|| self.atoms.test(cedar, numbers, self.overflow(test, &variables)))
    }

    fn renamed(&self, expr: &Expr, test: &Test, variables: &[Variable]) -> String {
        // Within a string its quotes would be escaped, so only a real input is replaced.
        test.inputs.iter().zip(variables).fold(expr.to_string(), |text, (input, variable)| {
            let number = self.atoms.number(variable.clone());
            text.replace(&format!("context[\"{}\"]", input.key), &format!("context.v{number}"))
        })
    }

    fn overflow(&self, test: &Test, variables: &[Variable]) -> Option<Formula> {
        let is_time = |input: &Input| input.field.source == Source::Time;
        let sums = test.expr.subexpressions().filter(|expr| can_overflow(expr));
        let sums = Vec::from_iter(sums.map(|sum| self.renamed(sum, test, variables)));
        // No real time is near the ends of the range.
        let is_safe = |sum: &String| test.inputs.iter().all(is_time) && sum.ends_with(".toDate()");
        (!sums.iter().all(is_safe)).then(|| self.atoms.other(format!("{sums:?} overflows")))
    }

    /// It may pass, not pass or fail. Both sides agree only on the same test of the same things.
    fn unknown(&self, test: &Test, reading: usize) -> Truth {
        let mut key = format!("{} in reading {reading} of", test.expr);
        for Input { field, ty, .. } in &test.inputs {
            key += &match field.source {
                Source::Effect => {
                    format!(" {:?}", [Effect::Read, Effect::Write].map(|it| self.has_effect(it)))
                }
                Source::Operation => format!(" {:?}", self.operations().formulas),
                source if Source::DESTINATIONS.contains(&source) => {
                    format!(" {:?}", self.destinations(source))
                }
                _ => format!(" {field:?} {ty}"),
            };
        }
        self.unless(self.atoms.other(format!("{key} fails")), self.atoms.other(key))
    }
}
