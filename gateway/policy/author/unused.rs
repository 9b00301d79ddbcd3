//! `policy unused`: which permits and tools the recorded calls needed, and the rules without the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use miette::Result;

use super::learn::as_each_method;
use crate::model::{Call, Decided, History, Principal, Verdict};
use crate::policy::Rules;
use crate::policy::facts::PolicyRequest;
use crate::policy::rule::{self, Resource, Role, Rule};
use crate::policy::snapshot::{FileKind, SHADOW, read_files};

const TOOLS: &str = "unused-tools.cedar";

pub struct Needs<'a> {
    rules: &'a Rules,
    /// The id of each permit, by its text.
    by_text: HashMap<&'a str, &'a str>,
    permits: BTreeSet<&'a str>,
    /// By the hash of earlier rules: whether their effects, pins and lists are today's.
    reads_the_same: HashMap<String, bool>,
    /// Each agent, action and resource of a call that was allowed or held.
    used: BTreeSet<(String, String, String)>,
}

impl<'a> Needs<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        let texts = rules
            .rules
            .iter()
            .rev()
            .filter_map(|rule| Some((rules.rule_text(&rule.id)?, &*rule.id)));
        Self {
            rules,
            by_text: texts.collect(),
            permits: BTreeSet::new(),
            reads_the_same: HashMap::new(),
            used: BTreeSet::new(),
        }
    }

    /// `then` are the rules that decided it. False if its permits, or what they read, have changed
    /// since, so that the call must be decided again.
    pub fn add_record(&mut self, agent: &str, decided: &Decided, then: &Rules) -> bool {
        self.used.insert((agent.into(), decided.action.clone(), decided.resource.clone()));
        let reads_the_same = || {
            let others = |rules: &'_ Rules| {
                let files = rules
                    .snapshot
                    .files
                    .iter()
                    .filter(|(path, _)| FileKind::of(path) != FileKind::Cedar);
                (
                    Vec::from_iter(files.map(|(path, text)| (path.clone(), text.clone()))),
                    rules.snapshot.settings.clone(),
                )
            };
            others(then) == others(self.rules)
        };
        if !*self.reads_the_same.entry(then.hash().into()).or_insert_with(reads_the_same) {
            return false;
        }
        let ids = if decided.verdict == Verdict::Allow { &decided.rules } else { &decided.permits };
        let today: Option<Vec<_>> =
            ids.iter().map(|id| self.by_text.get(then.rule_text(id)?).copied()).collect();
        today.filter(|ids| !ids.is_empty()).map(|ids| self.permits.extend(ids)).is_some()
    }

    pub fn add_call(
        &mut self,
        actor: &Principal,
        call: &Arc<Call>,
        history: &History,
        time: Timestamp,
    ) {
        for call in as_each_method(self.rules, call) {
            let permits =
                self.rules.permits_needed(PolicyRequest { actor, call: &call, time, history });
            self.permits.extend(permits.into_iter().map(|permit| permit.id.as_str()));
        }
    }

    /// For a call that cannot be decided again: any permit in whose scope it lies may be needed.
    pub fn add_unknown(&mut self, decided: &Decided) {
        let places = [Resource::Host, Resource::Server].map(|kind| kind(decided.resource.clone()));
        let in_scope = self.rules.rules.iter().filter(|rule| {
            rule.scope.covers_action(&decided.action)
                && places.iter().any(|it| rule.scope.resource.contains(it))
        });
        self.permits.extend(in_scope.map(|rule| rule.id.as_str()));
    }

    fn unused(&self) -> impl Iterator<Item = &'a Rule> {
        // One that gives a label does its work even where another lets the call through.
        let plain = self
            .rules
            .rules
            .iter()
            .filter(|rule| matches!(rule.role, Role::Permit { label: None }));
        plain.filter(|rule| !self.permits.contains(&*rule.id))
    }

    /// The id and the place of each.
    pub fn unused_permits(&self) -> Vec<(&'a str, String)> {
        self.unused().map(|rule| (rule.id.as_str(), rule.place())).collect()
    }

    /// Those that are pinned and that some permit names, as `SERVER/TOOL`.
    pub fn unused_tools(&self) -> Vec<String> {
        self.uncalled_tools(|rule| matches!(rule.role, Role::Permit { .. }))
    }

    fn uncalled_tools(&self, counts: impl Fn(&Rule) -> bool) -> Vec<String> {
        let called = BTreeSet::from_iter(self.used.iter().map(|(_, action, _)| action));
        let is_open = |id: &String| {
            let covering =
                Vec::from_iter(self.rules.rules.iter().filter(|rule| rule.scope.covers_action(id)));
            let bars = |rule: &&Rule| {
                matches!(rule.role, Role::Forbid { approval: None, budget: None, .. })
                    && rule.condition.is_absent()
                    && rule.scope.principal == rule::PrincipalScope::Any
            };
            covering.iter().any(|rule| counts(rule)) && !covering.iter().any(bars)
        };
        self.rules
            .tools
            .all()
            .map(|(id, _)| id)
            .filter(|id| !called.contains(id) && is_open(id))
            .collect()
    }

    /// Whether any of these agents, or with `None` any at all, made a call to the host or server.
    pub fn has_reached(&self, place: &Resource, agents: Option<&[String]>) -> bool {
        let (Resource::Host(name) | Resource::Server(name)) = place else { return true };
        self.used.iter().any(|(agent, _, resource)| {
            resource == name && agents.is_none_or(|all| all.contains(agent))
        })
    }

    /// The files of `folder` without the unused permits, and with a forbid for the unused tools that
    /// other permits still cover. A tool's pin stays, or the server would seem to have drifted.
    pub fn draft(&self, folder: &Path) -> Result<BTreeMap<String, String>> {
        let mut files = read_files(folder, |kind| kind != FileKind::Other)?;
        files.retain(|path, _| !path.starts_with(SHADOW));
        let unused = BTreeSet::from_iter(self.unused().map(|rule| &rule.id));
        // A pack's settings change the text that was compiled, but not the order of its rules.
        for (path, text) in
            files.iter_mut().filter(|(path, _)| FileKind::of(path) == FileKind::Cedar)
        {
            let own = self.rules.rules.iter().filter(|rule| *rule.file == **path);
            let spans =
                Vec::from_iter(rule::with_deep_stack(|| rule::spans(text))?.into_iter().zip(own));
            for (span, _) in spans.into_iter().rev().filter(|(_, rule)| unused.contains(&rule.id)) {
                text.replace_range(with_comments(text, span), "");
            }
        }
        let tools = self.uncalled_tools(|rule| {
            matches!(rule.role, Role::Permit { .. }) && !unused.contains(&rule.id)
        });
        if !tools.is_empty() {
            let actions =
                Vec::from_iter(tools.iter().map(|id| format!("\n  Action::{id:?}"))).join(",");
            files.entry(TOOLS.into()).or_default().push_str(&format!(
                "@reason(\"No agent has needed this tool.\")\nforbid (principal, action in [{actions}\n], resource);\n"
            ));
        }
        Ok(files)
    }
}

/// A rule's span, with the comment lines right above it and the blank lines after it.
fn with_comments(text: &str, span: std::ops::Range<usize>) -> std::ops::Range<usize> {
    let (before, after) =
        (text.get(..span.start).unwrap_or_default(), text.get(span.end..).unwrap_or_default());
    let is_comment = |line: &&str| {
        line.trim_start().starts_with("//") || !line.ends_with('\n') && line.trim().is_empty()
    };
    let comments = before.split_inclusive('\n').rev().take_while(is_comment);
    let length: usize = comments.map(str::len).sum();
    // Those at the top are the file's own.
    let start = if length == before.len() { span.start } else { span.start - length };
    start..text.len() - after.trim_start().len()
}
