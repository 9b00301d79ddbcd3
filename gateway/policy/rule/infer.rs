//! Gives each field the type that the rule uses it as.

use std::collections::BTreeMap;

use cedar_policy_core::ast::{BinaryOp, Expr, ExprKind, Literal, UnaryOp};

use super::{Field, RuleError, Source, Step, Type};

/// Levels of brackets and operators, not counting the links of an `&&` or `||` chain. Evaluation
/// recurses this deep on an ordinary stack.
const MAX_DEPTH: usize = 24;

#[derive(Default)]
struct Inference {
    fields: BTreeMap<Field, Type>,
    /// On the last pass, a field that nothing has typed gets the likeliest type.
    guessing: bool,
}

pub(super) fn fields(condition: &Expr) -> Result<BTreeMap<Field, Type>, RuleError> {
    let mut inference = Inference::default();
    // Comparing two fields tells nothing until a first pass has typed one of them.
    for guessing in [false, true] {
        inference.guessing = guessing;
        inference.visit(condition, Some(Type::Bool), 0)?;
    }
    Ok(inference.fields)
}

/// The operands of a chain of `&&`, or of `||`, from left to right.
pub(super) fn links(chain: &Expr) -> Vec<&Expr> {
    let mut links = Vec::new();
    let mut rest = vec![chain];
    while let Some(expr) = rest.pop() {
        match (chain.expr_kind(), expr.expr_kind()) {
            (ExprKind::And { .. }, ExprKind::And { left, right })
            | (ExprKind::Or { .. }, ExprKind::Or { left, right }) => rest.extend([&**right, left]),
            _ => links.push(expr),
        }
    }
    links
}

/// The types of a Cedar extension function's arguments and result.
fn signature(function: &str) -> (&'static [Type], Type) {
    use Type::{Bool, Datetime, Decimal, Duration, Ip, Long, String};
    match function {
        "decimal" => (&[String], Decimal),
        "ip" => (&[String], Ip),
        "datetime" => (&[String], Datetime),
        "duration" => (&[String], Duration),
        "offset" => (&[Datetime, Duration], Datetime),
        "durationSince" => (&[Datetime, Datetime], Duration),
        "toDate" => (&[Datetime], Datetime),
        "toTime" => (&[Datetime], Duration),
        _ if function.starts_with("to") => (&[Duration], Long),
        _ if function.starts_with("is") => (&[Ip, Ip], Bool),
        _ => (&[Decimal, Decimal], Bool),
    }
}

impl Inference {
    fn visit(&mut self, expr: &Expr, wanted: Option<Type>, depth: usize) -> Result<(), RuleError> {
        let here = |mistake: RuleError| mistake.at(expr.source_loc());
        if depth > MAX_DEPTH {
            let message = format!("the condition is nested more than {MAX_DEPTH} levels deep");
            return Err(here(RuleError::new(message, "Split it into several rules.")));
        }
        if let Some(field) = Field::tested_by(expr)? {
            return self.note(field, Type::Any).map_err(here);
        }
        if let Some(field) = Field::read_by(expr)? {
            return self.note_read(field, wanted).map_err(here);
        }
        for (operand, wanted) in self.operands(expr, wanted) {
            self.visit(operand, wanted, depth + 1)?;
        }
        Ok(())
    }

    /// Each operand, with the type that `expr` needs it to have.
    fn operands<'e>(&self, expr: &'e Expr, wanted: Option<Type>) -> Vec<(&'e Expr, Option<Type>)> {
        let set = |element: Option<Type>| element.map(|element| Type::Set(element.into()));
        let element = |set: Option<Type>| match set {
            Some(Type::Set(element)) => Some(*element),
            _ => None,
        };
        let guess = |likely: Type| self.guessing.then_some(likely);
        match expr.expr_kind() {
            ExprKind::And { .. } | ExprKind::Or { .. } => {
                links(expr).into_iter().map(|link| (link, Some(Type::Bool))).collect()
            }
            ExprKind::If { test_expr, then_expr, else_expr } => {
                let both = wanted.or_else(|| self.peek(expr));
                vec![(test_expr, Some(Type::Bool)), (then_expr, both.clone()), (else_expr, both)]
            }
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => vec![(arg, Some(Type::Bool))],
            ExprKind::UnaryApp { op: UnaryOp::Neg, arg } => vec![(arg, Some(Type::Long))],
            ExprKind::UnaryApp { op: UnaryOp::IsEmpty, arg } => {
                let known = set(element(self.peek(arg)));
                vec![(arg, known.or(set(guess(Type::Any))))]
            }
            ExprKind::BinaryApp { op, arg1, arg2 } => {
                // What a field is compared with says more than what it was taken for before.
                let either = || match Field::read_by(arg1) {
                    Ok(Some(field)) if field.fixed_type().is_none() => {
                        self.peek(arg2).or_else(|| self.peek(arg1))
                    }
                    _ => self.peek(arg1).or_else(|| self.peek(arg2)),
                };
                let same = |both: Option<Type>| (both.clone(), both);
                let (left, right) = match op {
                    BinaryOp::Eq => same(either().or(guess(Type::String))),
                    BinaryOp::Less | BinaryOp::LessEq => same(either().or(guess(Type::Long))),
                    BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul => same(Some(Type::Long)),
                    BinaryOp::ContainsAll | BinaryOp::ContainsAny => {
                        same(either().or(set(guess(Type::String))))
                    }
                    BinaryOp::Contains => {
                        let member = self.peek(arg2).or(element(self.peek(arg1)));
                        let member = member.or(guess(Type::String));
                        (set(member.clone()), member)
                    }
                    BinaryOp::In => same(Some(Type::Entity)),
                    BinaryOp::GetTag | BinaryOp::HasTag => (Some(Type::Entity), Some(Type::String)),
                };
                vec![(arg1, left), (arg2, right)]
            }
            ExprKind::ExtensionFunctionApp { fn_name, args } => {
                let mut types = signature(&fn_name.to_string()).0.iter().cloned();
                args.iter().map(|arg| (arg, types.next())).collect()
            }
            ExprKind::Like { expr, .. } => vec![(expr, Some(Type::String))],
            ExprKind::Is { expr, .. } => vec![(expr, Some(Type::Entity))],
            ExprKind::Set(items) => {
                let each = element(wanted.or_else(|| self.peek(expr)));
                items.iter().map(|item| (item, each.clone())).collect()
            }
            ExprKind::Record(members) => members.values().map(|member| (member, None)).collect(),
            ExprKind::GetAttr { expr, .. }
            | ExprKind::HasAttr { expr, .. }
            | ExprKind::ExtHasAttr { expr, .. } => vec![(expr, None)],
            _ => Vec::new(),
        }
    }

    /// The type of `expr`, as far as it is known.
    fn peek(&self, expr: &Expr) -> Option<Type> {
        if let Ok(Some(field)) = Field::read_by(expr) {
            let inferred = || self.fields.get(&field).filter(|ty| **ty != Type::Any).cloned();
            return field.fixed_type().or_else(inferred);
        }
        Some(match expr.expr_kind() {
            ExprKind::Lit(Literal::Long(_))
            | ExprKind::UnaryApp { op: UnaryOp::Neg, .. }
            | ExprKind::BinaryApp { op: BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul, .. } => {
                Type::Long
            }
            ExprKind::Lit(Literal::String(_)) => Type::String,
            ExprKind::Lit(Literal::EntityUID(_)) | ExprKind::Var(_) => Type::Entity,
            ExprKind::If { then_expr, else_expr, .. } => {
                self.peek(then_expr).or_else(|| self.peek(else_expr))?
            }
            ExprKind::ExtensionFunctionApp { fn_name, .. } => signature(&fn_name.to_string()).1,
            ExprKind::Set(items) => Type::Set(items.iter().find_map(|e| self.peek(e))?.into()),
            ExprKind::Record(_) => Type::Record,
            ExprKind::GetAttr { .. } => return None,
            _ => Type::Bool,
        })
    }

    fn note_read(&mut self, field: Field, wanted: Option<Type>) -> Result<(), RuleError> {
        let fixed = field.fixed_type();
        let untyped = self.fields.get(&field).is_none_or(|known| *known == Type::Any);
        let guess = (self.guessing && untyped).then_some(Type::String);
        let Some(ty) = fixed.clone().or(wanted).or(guess) else { return Ok(()) };
        let scalar = match &ty {
            Type::Set(element) => element,
            scalar => scalar,
        };
        let remedy = match scalar {
            Type::Record | Type::Set(_) => {
                "Objects may carry more than a rule expects, so test their members one by one. \
                 For objects in a list, write `context.args[\"items[]\"].name`."
            }
            Type::Entity if fixed.is_none() => "Compare it with text.",
            _ if field.steps.last().is_some_and(|step| Step::of(step).or_text) => {
                "A name that ends in ? skips text, so it can only lead to a member."
            }
            _ if field.source == Source::Headers && *scalar != ty => "A header is text.",
            _ => return self.note(field, ty),
        };
        Err(RuleError::new(format!("`{field}` cannot be read as {ty}"), remedy))
    }

    fn note(&mut self, field: Field, ty: Type) -> Result<(), RuleError> {
        for parent in field.parents() {
            self.merge(parent, Type::Record)?;
        }
        self.merge(field, ty)
    }

    fn merge(&mut self, field: Field, ty: Type) -> Result<(), RuleError> {
        let known = self.fields.get(&field).unwrap_or(&Type::Any);
        let Some(both) = common(known, &ty) else {
            return Err(RuleError::new(
                format!("`{field}` is read both as {known} and as {ty}"),
                "Use one type. A call whose field has another type makes the rule fail.",
            ));
        };
        self.fields.insert(field, both);
        Ok(())
    }
}

/// The type that fits both uses, if there is one.
pub(super) fn common(one: &Type, other: &Type) -> Option<Type> {
    match (one, other) {
        (Type::Any, ty) | (ty, Type::Any) => Some(ty.clone()),
        (Type::Set(one), Type::Set(other)) => Some(Type::Set(common(one, other)?.into())),
        _ => (one == other).then(|| one.clone()),
    }
}
