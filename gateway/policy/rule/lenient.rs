//! A test of the path as a server reads it that ignores capitals and a trailing slash.

use cedar_policy_core::ast::{Expr, ExprKind, Literal, Pattern, PatternElem};

use super::{Field, Source};
use crate::policy::pattern::lenient_pattern;

/// Stands for a pattern's own `*` beside the wildcards. No path has a `?` in it.
const STAR: char = '?';

/// The same test with its paths in their plainest spelling, if any of them is not.
pub(super) fn respelt(test: &Expr) -> Option<Expr> {
    match test.expr_kind() {
        ExprKind::Like { expr, pattern } if is_path(expr) => {
            Some(Expr::like(Expr::clone(expr), respelt_pattern(pattern)?))
        }
        ExprKind::BinaryApp { op, arg1, arg2 } if is_path(arg1) => {
            Some(Expr::binary_app(*op, Expr::clone(arg1), respelt_literal(arg2)?))
        }
        ExprKind::BinaryApp { op, arg1, arg2 } if is_path(arg2) => {
            Some(Expr::binary_app(*op, respelt_literal(arg1)?, Expr::clone(arg2)))
        }
        _ => None,
    }
}

fn is_path(expr: &Expr) -> bool {
    matches!(Field::read_by(expr), Ok(Some(Field { source: Source::Path, .. })))
}

fn respelt_literal(literal: &Expr) -> Option<Expr> {
    match literal.expr_kind() {
        ExprKind::Lit(Literal::String(path)) => lenient_pattern(path).map(Expr::val),
        ExprKind::Set(paths) => {
            let respelt = |path: &Expr| respelt_literal(path).unwrap_or_else(|| path.clone());
            let differs = paths.iter().any(|path| respelt_literal(path).is_some());
            differs.then(|| Expr::set(paths.iter().map(respelt)))
        }
        _ => None,
    }
}

fn respelt_pattern(pattern: &Pattern) -> Option<Pattern> {
    let text = pattern.iter().map(|element| match element {
        PatternElem::Wildcard => '*',
        PatternElem::Char('*') => STAR,
        PatternElem::Char(c) => *c,
    });
    let lenient = lenient_pattern(&text.collect::<String>())?;
    let elements = lenient.chars().map(|c| match c {
        '*' => PatternElem::Wildcard,
        STAR => PatternElem::Char('*'),
        c => PatternElem::Char(c),
    });
    Some(elements.collect())
}
