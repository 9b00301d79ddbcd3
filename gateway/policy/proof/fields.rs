//! When a field is there, and when a rule that reads it fails.

use super::atoms::{Fact, Slot, Variable};
use super::formula::{FALSE, Formula, TRUE};
use super::side::Side;
use crate::model::call::aws;
use crate::policy::rule::{Input, Shape, Source, Step, Type, pattern_text};

/// Text that is no plain path has one of these.
const UNPLAIN: &str = r#"$ like ".*" || $ like "*/.*" || $ like "*\\.*" || $ like "*//*" || $ like "*%*" || $ like "*\0*""#;

impl Side<'_> {
    fn method(&self) -> Option<&str> {
        self.target.call.as_http().map(|http| http.method.as_str())
    }

    /// That it pushes, or lists the refs for a push.
    pub fn is_git_push(&self) -> Formula {
        match self.method() {
            Some("POST") => self.paths.like("*/git-receive-pack"),
            _ => self.atoms.fact(Fact::Present(Slot::named(Source::Git, "operation"))),
        }
    }

    pub fn is_present(&self, slot: &Slot) -> Formula {
        let (f, call) = (self.formulas, &self.target.call);
        let fact = || self.atoms.fact(Fact::Present(slot.clone()));
        let action = call.as_mcp().map(|mcp| &mcp.action);
        let Some(parent) = slot.parent() else {
            let either = |one, other| f.any([self.paths.like(one), self.paths.like(other)]);
            return match (slot.field.source, self.method()) {
                (Source::Git, Some("POST")) => {
                    f.any([self.is_git_push(), either("*/git-upload-pack", "*/git-upload-archive")])
                }
                (Source::Git, Some("GET" | "HEAD" | "OPTIONS")) => {
                    f.all([self.paths.like("*/info/refs"), fact()])
                }
                (Source::Graphql, Some("GET" | "HEAD")) => fact(),
                (Source::Graphql, Some(_)) => f.any([either("*/graphql", "*/graphql/*"), fact()]),
                (source @ (Source::Aws | Source::Kubernetes), _) => {
                    (self.target.api == Some(source)).into()
                }
                (Source::Git | Source::Graphql, _) => FALSE,
                (Source::Github, _) => self.target.is_github().into(),
                (Source::Query | Source::Headers | Source::Scheme, method) => {
                    method.is_some().into()
                }
                (Source::Args, method) => (method.is_some() || action.is_some()).into(),
                (Source::Port, _) => call.host().is_some().into(),
                (Source::Uri, _) => action.and_then(|it| it.uri()).is_some().into(),
                (Source::Name, _) => action.and_then(|it| it.name()).is_some().into(),
                _ => TRUE,
            };
        };
        let own = match (slot.field.source, slot.field.steps.first().map(String::as_str)) {
            (Source::Git, Some("ref")) => {
                f.all([(self.method() == Some("POST")).into(), self.is_git_push(), fact()])
            }
            (Source::Git | Source::Graphql | Source::Kubernetes, _) => TRUE,
            (Source::Aws, Some(name)) if aws::Request::MEMBERS.contains(&name) => TRUE,
            // The pin refuses such a call before any rule sees it.
            (Source::Args, Some(first)) if self.pin_refuses(Step::of(first).name) => FALSE,
            _ => fact(),
        };
        f.all([self.is_present(&parent), own])
    }

    fn pin_refuses(&self, argument: &str) -> bool {
        let tool = self.rules.tools.of(&self.target.call);
        tool.is_some_and(|tool| !tool.is_open && !tool.declared.contains_key(argument))
    }

    /// That even `has` fails.
    pub fn is_unreadable(&self, slot: &Slot) -> Formula {
        let fact = self.atoms.fact(Fact::Unreadable(slot.clone()));
        let source = slot.field.source;
        let (outer, can_be) = match slot.parent() {
            Some(parent) if source.is_open() => {
                (self.is_unreadable(&parent), self.is_present(&parent))
            }
            Some(parent) => (self.is_unreadable(&parent), FALSE),
            None if source == Source::Git => (FALSE, self.method().is_some().into()),
            None if [Source::Args, Source::Query, Source::Graphql].contains(&source) => {
                (FALSE, self.is_present(slot))
            }
            None if source == Source::HasCardNumber => (self.has_unreadable_text(), FALSE),
            None => (FALSE, FALSE),
        };
        self.formulas.any([outer, self.formulas.all([can_be, fact])])
    }

    pub fn has_unreadable_text(&self) -> Formula {
        self.formulas
            .any([Source::Args, Source::Query].map(|it| self.is_unreadable(&Slot::root(it))))
    }

    pub fn variable(&self, Input { field, ty, .. }: &Input, reading: usize) -> Variable {
        // A fraction is read twice.
        let slot = match ty {
            Type::Long | Type::Decimal if field.source.is_open() => {
                Slot { field: field.clone(), reading }
            }
            _ => Slot::new(field, reading),
        };
        Variable::Field(slot, ty.clone())
    }

    /// That a test cannot use this input. `passes` is the test, if it has no other input.
    pub fn fails(&self, input: &Input, reading: usize, passes: Option<Formula>) -> Formula {
        let slot = Slot::new(&input.field, reading);
        let can_be_mistyped = input.field.source.is_open().into();
        let mistyped = self.atoms.fact(Fact::Mistyped(slot.clone(), input.ty.clone()));
        self.formulas.any([
            self.is_unreadable(&slot),
            !self.is_present(&slot),
            self.formulas.all([can_be_mistyped, mistyped]),
            self.misfits(input, &slot, passes),
        ])
    }

    /// That it could name another place than it seems to. It follows [`Shape::fits`].
    fn misfits(&self, input: &Input, slot: &Slot, passes: Option<Formula>) -> Formula {
        let (f, atoms) = (self.formulas, self.atoms);
        let unknown = || atoms.other(format!("{slot:?} misfits {:?}", input.shape));
        match (&input.shape, &input.ty) {
            (Shape::Free, _) => return FALSE,
            (_, Type::String) => {}
            _ => return unknown(),
        }
        let text = Variable::Field(slot.clone(), Type::String);
        let not_plain = atoms.fact(Fact::NotPlain(slot.clone()));
        let not_plain = atoms.implies(not_plain, || atoms.test_of(text.clone(), UNPLAIN));
        let is_absolute = || atoms.test_of(text.clone(), r#"$ like "/*""#);
        let once_resolved = |spellings: usize, patterns: &[_]| {
            f.any((0..spellings).flat_map(|spelling| {
                let number = atoms.number(Variable::Resolved(slot.clone(), spelling));
                patterns.iter().map(move |pattern: &cedar_policy_core::ast::Pattern| {
                    atoms.test(format!("context.v{number} like \"{pattern}\""), vec![number], None)
                })
            }))
        };
        let (if_passing, otherwise) = match &input.shape {
            Shape::Free => return FALSE,
            Shape::Path => return f.any([not_plain, !is_absolute()]),
            Shape::PathIfAbsolute => return f.all([not_plain, is_absolute()]),
            Shape::Url => return atoms.other(format!("{slot:?} is no plain URL")),
            Shape::PathIfMatching(pattern) => (
                atoms.fact(Fact::HasParentSegment(slot.clone())),
                once_resolved(1, std::slice::from_ref(pattern)),
            ),
            Shape::RelativePath(patterns) => {
                let is_simple = |text: String| {
                    let first = text.split('/').next().unwrap_or_default();
                    Shape::Path.fits(&format!("/{text}")) && !first.contains([':', '*'])
                };
                let escapes = atoms.other(format!("{slot:?} leaves its folder"));
                let is_exact = patterns.iter().map(pattern_text).all(is_simple);
                (
                    if is_exact { TRUE } else { unknown() },
                    f.any([escapes, once_resolved(3, patterns)]),
                )
            }
        };
        f.all([
            not_plain,
            passes.map_or_else(unknown, |passes| f.either(passes, if_passing, otherwise)),
        ])
    }
}
