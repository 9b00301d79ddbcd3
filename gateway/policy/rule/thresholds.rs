//! Finds limits on a number that a call gets past by leaving the number out.

use std::collections::BTreeSet;

use cedar_policy_core::ast::{BinaryOp, ExprKind};

use super::{Condition, Field, Source, Test, Type};

/// The fields in tests such as `has amount && amount > 100`, where a match stands in a call's way.
/// `restricts` says whether a match of the whole condition does.
pub fn omittable_thresholds(condition: &Condition, restricts: bool) -> BTreeSet<&Field> {
    let mut omittable = BTreeSet::new();
    let mut stopped = BTreeSet::new();
    visit(condition, restricts, &mut |part, restricts| match part {
        // The field's absence counts against the call, so the author has thought of it.
        Condition::Has(field) if !restricts => drop(stopped.insert(field)),
        Condition::All(parts) if restricts => {
            let limited = limited_fields(part);
            omittable.extend(parts.iter().filter_map(|part| match part {
                Condition::Has(field) if limited.contains(field) => Some(field),
                _ => None,
            }));
        }
        _ => {}
    });
    &omittable - &stopped
}

/// Gives `see` each part, and whether a match of that part stands in a call's way.
fn visit<'a>(condition: &'a Condition, restricts: bool, see: &mut impl FnMut(&'a Condition, bool)) {
    see(condition, restricts);
    match condition {
        Condition::All(parts) | Condition::Any(parts) => {
            parts.iter().for_each(|part| visit(part, restricts, see));
        }
        Condition::Not(inner) => visit(inner, !restricts, see),
        // An `if` says in its `else` what becomes of a call that fails its test.
        Condition::If(parts) => parts.iter().skip(1).for_each(|part| visit(part, restricts, see)),
        Condition::Has(_) | Condition::Test(_) => {}
    }
}

/// The numbers from the request that are compared by size anywhere in `condition`.
fn limited_fields(condition: &Condition) -> BTreeSet<&Field> {
    let mut fields = BTreeSet::new();
    visit(condition, true, &mut |part, _| {
        if let Condition::Test(test) = part
            && compares_size(test)
        {
            let numbers =
                test.inputs.iter().filter(|one| matches!(one.ty, Type::Long | Type::Decimal));
            fields.extend(numbers.map(|input| &input.field));
        }
    });
    fields.retain(|field| matches!(field.source, Source::Args | Source::Query | Source::Headers));
    fields
}

fn compares_size(test: &Test) -> bool {
    test.expr.subexpressions().any(|expr| match expr.expr_kind() {
        ExprKind::BinaryApp { op, .. } => matches!(op, BinaryOp::Less | BinaryOp::LessEq),
        ExprKind::ExtensionFunctionApp { fn_name, .. } => fn_name.to_string().contains("Than"),
        _ => false,
    })
}
