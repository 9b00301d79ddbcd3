//! A rule's `when` and `unless`, split at its logical operators.
//!
//! Cedar evaluates each [`Test`]. They are joined here, in three-valued logic, so that a field is
//! read only when the rule reaches it, and one that cannot be read matters only if it could change
//! the result. Cedar's own unknowns cannot tell that `unknown && false` is false.

use std::collections::BTreeMap;

use cedar_policy_core::ast::{
    BinaryOp, Expr, ExprKind, Literal, Pattern, PatternElem, UnaryOp, Var,
};

use super::infer::links;
use super::{Field, RuleError, Shape, Source, Type, lenient};

pub enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
    If(Box<[Condition; 3]>),
    Has(Field),
    Test(Test),
}

/// A Cedar expression whose context holds just its inputs.
pub struct Test {
    pub expr: Expr,
    pub inputs: Vec<Input>,
    /// Whether it names the principal, the action or the resource.
    pub uses_entities: bool,
    /// The same test with its paths in their plainest spelling, if they are in another.
    pub lenient: Option<Box<Test>>,
    /// Most tests are of this kind, and take several times as long through Cedar's evaluator.
    pub of_text: Option<TextTest>,
}

/// Compares one field with fixed text.
pub enum TextTest {
    Like(Pattern),
    OneOf(Vec<String>),
}

pub struct Input {
    pub key: String,
    pub field: Field,
    /// [`Type::Any`] asks whether the field is there.
    pub ty: Type,
    pub shape: Shape,
}

struct Rewriter<'a> {
    types: &'a BTreeMap<Field, Type>,
    inputs: Vec<Input>,
    uses_entities: bool,
}

impl Condition {
    /// Whether the rule has no `when` or `unless`.
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::All(parts) if parts.is_empty())
    }

    /// Each test, with whether it counts as it is (`true`), negated (`false`), or both ways.
    pub fn tests(&self) -> Vec<(&Test, Option<bool>)> {
        let turned = |part, turn: fn(bool) -> Option<bool>| {
            Self::tests(part).into_iter().map(move |(test, sign)| (test, sign.and_then(turn)))
        };
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::tests).collect(),
            Self::If(parts) => {
                let [test, then, otherwise] = &**parts;
                turned(test, |_| None).chain(then.tests()).chain(otherwise.tests()).collect()
            }
            Self::Not(inner) => turned(inner, |sign| Some(!sign)).collect(),
            Self::Has(_) => Vec::new(),
            Self::Test(test) => vec![(test, Some(true))],
        }
    }

    /// The type and the id of each entity that it names.
    pub fn entities(&self) -> Vec<(String, String)> {
        self.tests().into_iter().flat_map(|(test, _)| test.entities()).collect()
    }

    /// Patterns of which `source` must match one, if the condition cannot hold otherwise.
    pub fn requires(&self, source: Source) -> Option<Vec<Pattern>> {
        match self {
            Self::All(parts) => parts.iter().find_map(|part| part.requires(source)),
            Self::Any(parts) => {
                let each: Option<Vec<_>> = parts.iter().map(|it| it.requires(source)).collect();
                each.map(|patterns| patterns.concat())
            }
            Self::Test(test) if test.reads_only(source) => test.patterns(),
            _ => None,
        }
    }

    /// The parts that must hold and read no context, such as a list of hosts.
    pub fn tests_of_scope(&self) -> impl Iterator<Item = &Self> {
        let parts = if let Self::All(parts) = self { &**parts } else { &[] };
        parts.iter().filter(|part| matches!(part, Self::Test(test) if test.inputs.is_empty()))
    }

    pub(super) fn compile(expr: &Expr, types: &BTreeMap<Field, Type>) -> Result<Self, RuleError> {
        if let Some(field) = Field::tested_by(expr)? {
            return Ok(Self::Has(field));
        }
        let part = |expr: &Expr| Self::compile(expr, types);
        let parts = || links(expr).into_iter().map(part).collect::<Result<_, _>>();
        Ok(match expr.expr_kind() {
            ExprKind::And { .. } => Self::All(parts()?),
            ExprKind::Or { .. } => Self::Any(parts()?),
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => Self::Not(part(arg)?.into()),
            ExprKind::If { test_expr, then_expr, else_expr } => {
                Self::If([part(test_expr)?, part(then_expr)?, part(else_expr)?].into())
            }
            _ => Self::Test(Test::compile(expr, types)?),
        })
    }
}

impl Test {
    pub fn entities(&self) -> impl Iterator<Item = (String, String)> {
        self.expr.subexpressions().filter_map(|expr| match expr.expr_kind() {
            ExprKind::Lit(Literal::EntityUID(uid)) => {
                Some((uid.entity_type().to_string(), AsRef::<str>::as_ref(uid.eid()).into()))
            }
            _ => None,
        })
    }

    pub fn reads_only(&self, source: Source) -> bool {
        matches!(self.inputs.as_slice(), [input] if input.field.source == source)
    }

    /// If it compares one field with fixed text: it passes just when one of these matches.
    pub fn patterns(&self) -> Option<Vec<Pattern>> {
        let exactly = |text: &String| text.chars().map(PatternElem::Char).collect();
        Some(match self.of_text.as_ref()? {
            TextTest::Like(pattern) => vec![pattern.clone()],
            TextTest::OneOf(texts) => texts.iter().map(exactly).collect(),
        })
    }

    fn compile(expr: &Expr, types: &BTreeMap<Field, Type>) -> Result<Self, RuleError> {
        let lenient = lenient::respelt(expr).map(|respelt| Self::compile(&respelt, types));
        let mut rewriter = Rewriter { types, inputs: Vec::new(), uses_entities: false };
        let expr = rewriter.rewrite(expr, &Shape::Free)?;
        let Rewriter { inputs, uses_entities, .. } = rewriter;
        let lenient = lenient.transpose()?.map(Box::new);
        Ok(Self { of_text: TextTest::of(&expr), expr, inputs, uses_entities, lenient })
    }
}

impl TextTest {
    fn of(expr: &Expr) -> Option<Self> {
        let is_field = |expr: &Expr| {
            matches!(expr.expr_kind(), ExprKind::GetAttr { expr, .. }
            if matches!(expr.expr_kind(), ExprKind::Var(Var::Context)))
        };
        let text = |expr: &Expr| match expr.expr_kind() {
            ExprKind::Lit(Literal::String(text)) => Some(text.to_string()),
            _ => None,
        };
        match expr.expr_kind() {
            ExprKind::Like { expr, pattern } if is_field(expr) => Some(Self::Like(pattern.clone())),
            ExprKind::BinaryApp { op, arg1, arg2 } => {
                Some(Self::OneOf(match (op, arg1.expr_kind()) {
                    (BinaryOp::Eq, _) if is_field(arg1) => vec![text(arg2)?],
                    (BinaryOp::Eq, _) if is_field(arg2) => vec![text(arg1)?],
                    (BinaryOp::Contains, ExprKind::Set(items)) if is_field(arg2) => {
                        items.iter().map(text).collect::<Option<_>>()?
                    }
                    _ => return None,
                }))
            }
            _ => None,
        }
    }

    pub fn passes(&self, text: &str) -> bool {
        match self {
            Self::Like(pattern) => pattern.wildcard_match(text),
            Self::OneOf(texts) => texts.iter().any(|it| it == text),
        }
    }
}

impl Rewriter<'_> {
    fn rewrite(&mut self, expr: &Expr, shape: &Shape) -> Result<Expr, RuleError> {
        if let Some(field) = Field::tested_by(expr)? {
            return Ok(self.input(field, Type::Any, Shape::Free));
        }
        if let Some(field) = Field::read_by(expr)? {
            let ty = self.types.get(&field).cloned().unwrap_or(Type::String);
            return Ok(self.input(field, ty, shape.clone()));
        }
        Ok(match expr.expr_kind() {
            ExprKind::Lit(literal) => Expr::val(literal.clone()),
            ExprKind::Var(var) => {
                self.uses_entities = true;
                Expr::var(*var)
            }
            ExprKind::And { .. } => balanced(self.all(links(expr), &Shape::Free)?, Expr::and),
            ExprKind::Or { .. } => balanced(self.all(links(expr), &Shape::Free)?, Expr::or),
            ExprKind::If { test_expr, then_expr, else_expr } => Expr::ite(
                self.rewrite(test_expr, &Shape::Free)?,
                self.rewrite(then_expr, shape)?,
                self.rewrite(else_expr, shape)?,
            ),
            ExprKind::UnaryApp { op, arg } => Expr::unary_app(*op, self.rewrite(arg, shape)?),
            ExprKind::BinaryApp { op, arg1, arg2 } => Expr::binary_app(
                *op,
                self.rewrite(arg1, &Shape::beside(arg2))?,
                self.rewrite(arg2, &Shape::beside(arg1))?,
            ),
            ExprKind::ExtensionFunctionApp { fn_name, args } => {
                Expr::call_extension_fn(fn_name.clone(), self.all(args.iter(), &Shape::Free)?)
            }
            ExprKind::Like { expr, pattern } => {
                Expr::like(self.rewrite(expr, &Shape::of_pattern(pattern))?, pattern.clone())
            }
            ExprKind::Is { expr, entity_type } => {
                Expr::is_entity_type(self.rewrite(expr, &Shape::Free)?, entity_type.clone())
            }
            ExprKind::Set(items) => Expr::set(self.all(items.iter(), shape)?),
            _ => {
                let remedy = "Compare fields one by one, with plain values.";
                let mistake = RuleError::new("a rule cannot use a record literal", remedy);
                return Err(mistake.at(expr.source_loc()));
            }
        })
    }

    fn all<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        shape: &Shape,
    ) -> Result<Vec<Expr>, RuleError> {
        exprs.into_iter().map(|expr| self.rewrite(expr, shape)).collect()
    }

    fn input(&mut self, field: Field, ty: Type, shape: Shape) -> Expr {
        let key = self.inputs.len().to_string();
        let read = Expr::get_attr(Expr::var(Var::Context), key.as_str().into());
        self.inputs.push(Input { key, field, ty, shape });
        read
    }
}

/// Joins a chain as a shallow tree, so that a long one takes little stack.
fn balanced(mut links: Vec<Expr>, join: fn(Expr, Expr) -> Expr) -> Expr {
    if links.len() < 2 {
        return links.pop().unwrap_or(Expr::val(false));
    }
    let right = links.split_off(links.len() / 2);
    join(balanced(links, join), balanced(right, join))
}
