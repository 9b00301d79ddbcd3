//! `policy test`: the cases in `tests.toml` files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use jiff::Timestamp;
use miette::Result;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::Simulator;
use super::test_case::{Expected, TestCase};
use crate::model::flow::FirstSeen;
use crate::model::{Call, Claims, History, Principal, Verdict};
use crate::policy::compile::from_toml;
use crate::policy::facts::spelling;
use crate::policy::history::{HistoryUpdate, Measure};
use crate::policy::rule::RuleError;
use crate::policy::snapshot::{FileKind, SHADOW, read_files};
use crate::policy::{Decision, Rules};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CasesFile {
    agent: Option<String>,
    groups: Option<Vec<String>>,
    claims: Option<Claims>,
    #[serde(default)]
    case: Vec<Spanned<TestCase>>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    /// The file and line of the case.
    pub id: String,
    pub name: String,
    pub passed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

#[derive(Debug, Default)]
pub struct TestReport {
    pub outcomes: Vec<Outcome>,
    /// The ids of the rules that no case matches.
    pub unreached: Vec<String>,
}

/// The history that the steps of one case build up.
#[derive(Default)]
struct Past {
    labels: HashMap<String, BTreeSet<String>>,
    spending: Vec<(String, Timestamp, i64)>,
}

pub fn run_tests(live: &Rules, simulator: &Simulator, folder: &Path) -> Result<TestReport> {
    let mut outcomes = Vec::new();
    let mut reached = BTreeSet::new();
    for (path, text) in read_files(folder, |kind| kind == FileKind::Tests)? {
        let ran = match live.shadow().filter(|_| path.starts_with(SHADOW)) {
            Some(candidate) => run_file(candidate, simulator, &path, &text, &mut BTreeSet::new()),
            None => run_file(live, simulator, &path, &text, &mut reached),
        };
        outcomes.extend(ran.map_err(|mistake| mistake.report(&path, &text))?);
    }
    let ids = live.rules.iter().map(|rule| rule.id.clone());
    Ok(TestReport { outcomes, unreached: ids.filter(|id| !reached.contains(id)).collect() })
}

fn run_file(
    rules: &Rules,
    simulator: &Simulator,
    path: &str,
    text: &str,
    reached: &mut BTreeSet<String>,
) -> Result<Vec<Outcome>, RuleError> {
    let CasesFile { agent, groups, claims, case } = from_toml(text)?;
    let groups = groups.or_else(|| Some(vec![simulator.packs.group_for(path, text)?.clone()]));
    let defaults = TestCase { agent, groups, claims, ..TestCase::default() };
    let breaks: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let outcomes = case.into_iter().map(|case| {
        let span = case.span();
        let case = case.into_inner().within(&defaults);
        let line = breaks.partition_point(|at| *at < span.start) + 1;
        let failure = run_case(rules, simulator, &case, reached).map_err(|why| RuleError {
            span: Some(span),
            ..RuleError::new(why, "docs/policy-tools.md describes the keys of a case.")
        })?;
        let name = case.name.or(case.request).or(case.tool).unwrap_or_default();
        Ok(Outcome { id: format!("{path}:{line}"), name, passed: failure.is_none(), failure })
    });
    outcomes.collect()
}

/// What went otherwise than expected. An error is a mistake in the case itself.
fn run_case(
    rules: &Rules,
    simulator: &Simulator,
    case: &TestCase,
    reached: &mut BTreeSet<String>,
) -> Result<Option<String>, String> {
    let is_call = case.request.is_some() || case.tool.is_some() || case.expect.is_some();
    let steps = match case.step.as_slice() {
        [] => std::slice::from_ref(case),
        steps if !is_call && steps.iter().all(|step| step.step.is_empty()) => steps,
        _ => return Err("a case is either one call or a list of steps".into()),
    };
    let mut past = Past::default();
    let mut time = case.time.unwrap_or_else(Timestamp::now);
    for (number, step) in (1..).zip(steps) {
        let step = step.clone().within(case);
        let expected = step.expect.ok_or("`expect` is missing: allow, hold, deny or cut")?;
        let simulated = simulator.simulate(&step)?;
        let (actor, call) = (&simulated.actor, &simulated.call);
        time = step.time.unwrap_or(time);
        let first_seen = Some(step.first_seen());
        past.labels
            .entry(actor.id.clone())
            .or_default()
            .extend(step.labels.iter().flatten().cloned());
        let history = History { first_seen, ..past.history(rules, actor, call, time) };
        let explained = simulated.explain(rules, &history, time)?;
        reached.extend(explained.reached().cloned());
        let decision = &explained.decision;
        let goes = decision.verdict == Verdict::Allow
            || (decision.verdict == Verdict::Hold && step.approved == Some(true));
        let bytes = step.response_bytes.unwrap_or_default().into();
        let cut = goes && !past.add(&decision.history_update, &history, actor, time, bytes);
        if let Some(failure) = step.compare(expected, decision, cut, || rules.summary(call)) {
            let place =
                if case.step.is_empty() { String::new() } else { format!("step {number}: ") };
            return Ok(Some(place + &failure));
        }
    }
    Ok(None)
}

impl From<Verdict> for Expected {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Allow => Self::Allow,
            Verdict::Hold => Self::Hold,
            Verdict::Deny => Self::Deny,
        }
    }
}

impl TestCase {
    pub(super) fn first_seen(&self) -> BTreeMap<String, FirstSeen> {
        let received = self.received.iter().flatten().filter_map(|link| spelling(link));
        received.map(|link| (link, FirstSeen::Reply)).collect()
    }

    /// Takes who calls from `outer`, where it does not say.
    fn within(mut self, outer: &Self) -> Self {
        self.agent = self.agent.or_else(|| outer.agent.clone());
        self.actor = self.actor.or_else(|| outer.actor.clone());
        self.groups = self.groups.or_else(|| outer.groups.clone());
        self.labels = self.labels.or_else(|| outer.labels.clone());
        self.claims = self.claims.or_else(|| outer.claims.clone());
        self
    }

    fn compare(
        &self,
        expected: Expected,
        decision: &Decision,
        cut: bool,
        summary: impl Fn() -> String,
    ) -> Option<String> {
        let Decision { rules, reason, effect, .. } = decision;
        let got = if cut { Expected::Cut } else { decision.verdict.into() };
        if got != expected {
            let by =
                if rules.is_empty() { String::new() } else { format!(" by {}", rules.join(", ")) };
            let verdicts = format!("expected {expected:?}, got {got:?}").to_lowercase();
            return Some(format!("{verdicts}{by}. {reason}").trim_end().to_owned());
        }
        if let Some(rule) = self.rule.as_ref().filter(|rule| !rules.contains(rule)) {
            return Some(format!("expected the rule {rule}, got {rules:?}"));
        }
        if let Some(wanted) = self.effect.filter(|wanted| wanted != effect) {
            return Some(format!(
                "expected the effect {}, got {}",
                wanted.as_str(),
                effect.as_str()
            ));
        }
        let wanted = self.summary.as_ref()?;
        let got = summary();
        (*wanted != got).then(|| format!("expected the summary {wanted:?}, got {got:?}"))
    }
}

impl Past {
    fn history(&self, rules: &Rules, actor: &Principal, call: &Call, now: Timestamp) -> History {
        let spent = rules.budgets(actor, call).into_iter().map(|budget| {
            let account = budget.account(actor);
            let counted = self.spending.iter().filter(|(name, at, _)| {
                *name == account && now.duration_since(*at).unsigned_abs() < budget.window.0
            });
            (budget.rule.clone(), counted.fold(0, |sum, spent| spent.2.saturating_add(sum)))
        });
        History {
            labels: self.labels.get(&actor.id).cloned().unwrap_or_default(),
            spent: spent.collect(),
            ..History::default()
        }
    }

    /// Remembers a call that went ahead, and says whether its reply fits its byte budgets.
    fn add(
        &mut self,
        history_update: &HistoryUpdate,
        before: &History,
        actor: &Principal,
        time: Timestamp,
        bytes: i64,
    ) -> bool {
        self.labels
            .entry(actor.id.clone())
            .or_default()
            .extend(history_update.labels.iter().cloned());
        let mut fits = true;
        for charge in &history_update.charges {
            let room = charge.budget.limit - before.spent.get(&charge.budget.rule).unwrap_or(&0);
            let amount = match charge.budget.measure {
                Measure::Bytes if charge.excused => bytes,
                Measure::Bytes => {
                    fits &= bytes <= room;
                    bytes.min(room)
                }
                Measure::Calls | Measure::Sum(_) => charge.amount,
            };
            self.spending.push((charge.budget.account(actor), time, amount));
        }
        fits
    }
}
