//! What effects and pins say of a call, as formulas. It follows `Effects::classify`.

use std::collections::{BTreeMap, BTreeSet};

use super::atoms::{Fact, Slot};
use super::conditions::Truth;
use super::formula::{FALSE, Formula, TRUE};
use super::paths::Spelling;
use super::side::Side;
use crate::model::flow::{Audience, ResultKind};
use crate::model::{Effect, McpAction};
use crate::policy::effects::{Entry, by_precedence};
use crate::policy::pattern::{PathPattern, may_overlap};
use crate::policy::rule::{Field, Source};

pub struct Operations<'a> {
    /// With the empty name, for a request that is none.
    pub names: BTreeSet<&'a str>,
    pub formulas: BTreeMap<&'a str, Formula>,
    pub fails: Formula,
}

pub struct Classification<'a> {
    pub is_irreversible: Formula,
    pub is_read: Formula,
    /// Its audience is not `own`.
    pub goes_outside: Formula,
    pub is_open: Formula,
    pub has_undeclared: Formula,
    /// Each argument that may name destinations, whether it is one of `changes`, and when it counts.
    pub declared: Vec<(&'a Field, bool, Formula)>,
    pub results: BTreeMap<ResultKind, Formula>,
}

/// An entry in one reading.
struct Match<'a> {
    entry: &'a Entry,
    certain: Formula,
    /// It matches, or it is in doubt.
    possible: Formula,
}

impl Operations<'_> {
    pub fn is(&self, name: &str) -> Formula {
        self.formulas.get(name).copied().unwrap_or(FALSE)
    }
}

impl<'a> Side<'a> {
    pub fn has_effect(&self, effect: Effect) -> Formula {
        let Classification { is_read, is_irreversible, .. } = *self.classification();
        match effect {
            Effect::Read => is_read,
            Effect::Write => self.formulas.all([!is_read, !is_irreversible]),
            Effect::Irreversible => is_irreversible,
        }
    }

    pub fn operations(&self) -> &Operations<'a> {
        self.operations.get_or_init(|| {
            let f = self.formulas;
            let is_http = self.target.call.as_http().is_some();
            let ordered = by_precedence(if is_http { &self.entries } else { &[] });
            let as_sent = |path| self.paths.of_effect(Spelling::AsSent, path);
            let plainest =
                |path: &PathPattern| self.paths.of_effect(Spelling::Plainest, path.plainest());
            let mut chosen = BTreeMap::<_, [Vec<_>; 2]>::new();
            for (at, (path, name)) in ordered.iter().enumerate() {
                let before = ordered.iter().take(at).map(|(other, _)| *other);
                let before = Vec::from_iter(before.filter(|other| may_overlap(path, other)));
                let [own, lenient] = chosen.entry(*name).or_default();
                own.push(f.all([as_sent(path), !f.any(before.iter().map(|it| as_sent(it)))]));
                lenient.push(f.all([plainest(path), !f.any(before.iter().map(|it| plainest(it)))]));
            }
            let chosen = chosen.into_iter().map(|(name, each)| (name, each.map(|all| f.any(all))));
            let chosen = Vec::from_iter(chosen);
            let differs = chosen.iter().map(|(_, [own, lenient])| f.all([*lenient, !*own]));
            let has_empty_segment =
                if ordered.is_empty() { FALSE } else { self.paths.like("*//*") };
            let fails = f.any(differs.chain([has_empty_segment]));
            let mut formulas =
                BTreeMap::from_iter(chosen.iter().map(|(name, [own, _])| (*name, *own)));
            formulas.insert("", !f.any(ordered.iter().map(|(path, _)| as_sent(path))));
            Operations { names: formulas.keys().copied().collect(), formulas, fails }
        })
    }

    fn entry_truth(&self, entry: &Entry, reading: usize) -> Truth {
        let f = self.formulas;
        if self.target.call.as_http().is_none() {
            return self.unless(FALSE, (entry.paths.is_empty() && entry.when.is_none()).into());
        }
        let always = Truth { yes: TRUE, no: FALSE };
        let when = entry.when.as_ref().map_or(always, |it| self.truth(&it.condition, reading));
        if entry.paths.is_empty() {
            return when;
        }
        let fits = f.any(entry.paths.iter().map(|it| self.paths.of_effect(Spelling::AsSent, it)));
        let nearly = f.any(entry.paths.iter().flat_map(|it| {
            [(Spelling::Plain, it), (Spelling::Plainest, it), (Spelling::Plainest, it.plainest())]
                .map(|(spelling, pattern)| self.paths.of_effect(spelling, pattern))
        }));
        let is_plain = !self.paths.like("*//*");
        let yes = f.all([is_plain, fits, when.yes]);
        let no = f.all([is_plain, f.any([when.no, f.all([!fits, !nearly])])]);
        let Some(name) = &entry.operation else { return Truth { yes, no } };
        let is_own = self.unless(self.operations().fails, self.operations().is(name));
        Truth { yes: f.all([yes, is_own.yes]), no: f.any([no, is_own.no]) }
    }

    pub fn classification(&self) -> &Classification<'a> {
        self.classification.get_or_init(|| match self.target.call.as_mcp() {
            Some(mcp) => self.classify_mcp(&mcp.action),
            None => self.classify_http(),
        })
    }

    fn classify_mcp(&self, action: &McpAction) -> Classification<'a> {
        let f = self.formulas;
        let tool = self.rules.tools.of(&self.target.call);
        let effect = match action {
            McpAction::Tool { .. } => tool.map_or(Effect::Irreversible, |tool| tool.effect),
            McpAction::Sample | McpAction::Elicit => Effect::Write,
            _ => Effect::Read,
        };
        let has_undeclared = tool.filter(|tool| tool.is_open).map_or(FALSE, |tool| {
            self.atoms.other(format!("an argument beside {:?}", tool.declared.keys()))
        });
        let is_on_web = action.uri().map_or(FALSE, |_| self.atoms.other("the URI is on the web"));
        let audience = tool.map_or(Audience::Own, |tool| tool.audience);
        let fields = tool.iter().flat_map(|tool| {
            let changes = tool.changes.iter().map(|field| (field, true, TRUE));
            tool.destinations.iter().map(|field| (field, false, TRUE)).chain(changes)
        });
        let results = ResultKind::ALL.map(|kind| match tool {
            Some(tool) if !tool.result.contains(&kind) => {
                let may_be_private = kind == ResultKind::Private && !tool.destinations.is_empty();
                let key = format!(
                    "{:?} is private by {}",
                    tool.destinations,
                    self.lists.own_key(self.number)
                );
                (kind, if may_be_private { self.atoms.other(key) } else { FALSE })
            }
            _ => (kind, TRUE),
        });
        Classification {
            is_irreversible: (effect == Effect::Irreversible).into(),
            is_read: (effect == Effect::Read).into(),
            goes_outside: f.any([(audience != Audience::Own).into(), has_undeclared, is_on_web]),
            is_open: f.any([
                (audience == Audience::Open).into(),
                f.all([has_undeclared, (effect != Effect::Read).into()]),
            ]),
            has_undeclared,
            declared: fields.collect(),
            results: results.into(),
        }
    }

    fn classify_http(&self) -> Classification<'a> {
        let f = self.formulas;
        let readings = Vec::from_iter((0..self.readings).map(|reading| self.matches(reading)));
        let ever = |test: &dyn Fn(&[Match]) -> Formula| f.any(readings.iter().map(|it| test(it)));
        let certain = |all: &[Match], has: &dyn Fn(&Entry) -> bool| {
            f.any(all.iter().filter(|it| has(it.entry)).map(|it| it.certain))
        };
        let possible = |all: &[Match], has: &dyn Fn(&Entry) -> bool| {
            f.any(all.iter().filter(|it| has(it.entry)).map(|it| it.possible))
        };
        let at_least = |effect: Effect| {
            ever(&|all| {
                let by_default =
                    f.all([!certain(all, &|it| it.is.is_some()), !self.reads_by_default()]);
                f.any([possible(all, &|it| it.is >= Some(effect)), by_default])
            })
        };
        let is_open = ever(&|all| {
            let is_stated = certain(all, &|it| it.audience.is_some());
            f.any([possible(all, &|it| it.audience == Some(Audience::Open)), !is_stated])
        });
        let is_addressed =
            ever(&|all| certain(all, &|it| it.audience == Some(Audience::Addressed)));
        let is_private = f.any([
            self.rules.is_private(self.target.call.resource()).into(),
            f.all([self.target.call.as_http().is_some().into(), self.atoms.fact(Fact::SignedIn)]),
        ]);
        let results = ResultKind::ALL.map(|kind| {
            let by_default = if kind == ResultKind::Private { is_private } else { TRUE };
            let gives = |entry: &Entry| entry.result.iter().flatten().any(|it| *it == kind);
            let is_stated = |all: &[Match]| certain(all, &|it| it.result.is_some());
            (
                kind,
                ever(&|all| f.any([possible(all, &gives), f.all([!is_stated(all), by_default])])),
            )
        });
        let fields = BTreeSet::from_iter(self.entries.iter().flat_map(|entry| &entry.destinations));
        let declared = fields.into_iter().map(|field| {
            (field, false, ever(&|all| possible(all, &|it| it.destinations.contains(field))))
        });
        Classification {
            is_irreversible: at_least(Effect::Irreversible),
            is_read: !at_least(Effect::Write),
            goes_outside: f.any([is_open, is_addressed]),
            is_open,
            has_undeclared: FALSE,
            declared: declared.collect(),
            results: results.into(),
        }
    }

    fn matches(&self, reading: usize) -> Vec<Match<'a>> {
        let each = self.entries.iter().map(|entry| {
            let truth = self.entry_truth(entry, reading);
            let certain = if entry.fits_method(&self.target.call) { truth.yes } else { FALSE };
            Match { entry, certain, possible: !truth.no }
        });
        each.collect()
    }

    fn reads_by_default(&self) -> Formula {
        match self.target.action.as_str() {
            "GET" | "HEAD" | "OPTIONS" => TRUE,
            "POST" => {
                let git = Slot::root(Source::Git);
                let updates = (0..self.readings).map(|reading| {
                    self.is_present(&Slot { reading, ..Slot::named(Source::Git, "ref") })
                });
                self.formulas.all([
                    self.is_present(&git),
                    !self.is_unreadable(&git),
                    !self.formulas.any(updates),
                ])
            }
            _ => FALSE,
        }
    }
}
