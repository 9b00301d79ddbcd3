//! `policy learn`: drafts the narrowest permits that cover the calls that an actor made.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;

use jiff::Timestamp;
use miette::{IntoDiagnostic, Result};
use serde_json::{Map, Value};

use super::Simulator;
use super::test_case::{Expected, Json, TestCase};
use crate::base::text;
use crate::model::call::{AliasCause, git};
use crate::model::{Call, History, HttpCall, McpAction, McpCall, Principal, Verdict};
use crate::policy::Rules;
use crate::policy::facts::PolicyRequest;
use crate::policy::rule::{Kind, Role, Shape};
use crate::policy::snapshot::{FileKind, SHADOW};

const POLICY: &str = "learned.cedar";
const TESTS: &str = "learned.tests.toml";

/// Stands for a path's own `*` beside the wildcards. No path has a `?` in it.
pub(super) const STAR: &str = "?";

/// Past this many patterns for one method on one host, they are shortened.
const MAX_PATTERNS: usize = 8;

/// What has been seen of an agent's calls.
#[derive(Default)]
pub struct Learner {
    /// By agent, resource and action.
    uses: BTreeMap<(String, String, String), ByBasis>,
}

/// By the conditions of the present permit, or `None` for the calls that have no permit.
type ByBasis = BTreeMap<Option<String>, Usage>;

struct Usage {
    actor: Arc<Principal>,
    /// The first such call, which becomes a test.
    sample: Arc<Call>,
    calls: usize,
    schemes: BTreeSet<&'static str>,
    paths: BTreeSet<String>,
    refs: BTreeSet<String>,
    deletes: bool,
    /// Ports, URIs or prompt names, as Cedar literals.
    targets: BTreeSet<String>,
    /// The folder above every value, for each argument that was always a path.
    folders: BTreeMap<String, Vec<String>>,
}

/// A whole policies folder.
pub struct Draft {
    pub files: BTreeMap<String, String>,
    pub permits: usize,
    /// How many of them cover calls that the present rules do not permit.
    pub unreviewed: usize,
}

/// The arguments that are absolute paths, as the segments of their folders.
fn folders(call: &McpCall) -> BTreeMap<String, Vec<String>> {
    let arguments = call.arguments().and_then(|json| serde_json::from_str(json.text()).ok());
    let arguments: Map<String, Value> = arguments.unwrap_or_default();
    let folders = arguments.into_iter().filter_map(|(name, value)| {
        let path =
            value.as_str().filter(|path| Shape::Path.fits(path) && !path.contains(['*', '\n']))?;
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let folder = path.rsplit_once('/').filter(|_| plain)?.0;
        Some((name, folder.split('/').skip(1).map(Into::into).collect()))
    });
    folders.collect()
}

/// A path with its numbers, hashes and UUIDs replaced by `*`, since they differ from run to run.
pub(super) fn generalise(path: &str) -> String {
    let is_id = |segment: &str| {
        let hex = segment.len() >= 16 && segment.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        hex || (!segment.is_empty() && segment.chars().all(|c| c.is_ascii_digit()))
    };
    path.split('/')
        .map(|segment| if is_id(segment) { "*" } else { segment })
        .collect::<Vec<_>>()
        .join("/")
}

/// Cuts patterns to fewer segments until few enough remain.
fn shortened(paths: &BTreeSet<String>) -> BTreeSet<String> {
    let cut = |depth: usize| -> BTreeSet<_> {
        let cut = |path: &String| match path.match_indices('/').nth(depth) {
            Some((at, _)) => format!("{}/*", path.get(..at).unwrap_or_default()),
            None => path.clone(),
        };
        paths.iter().map(cut).collect()
    };
    (0..=16).rev().map(cut).find(|patterns| patterns.len() <= MAX_PATTERNS).unwrap_or_default()
}

fn list<T: std::fmt::Debug>(items: impl IntoIterator<Item = T>) -> String {
    format!("{:?}", Vec::from_iter(items))
}

impl Learner {
    /// Notes a call, under each method that it needs a permit for.
    pub fn add(
        &mut self,
        rules: &Rules,
        actor: &Arc<Principal>,
        call: &Arc<Call>,
        history: &History,
        time: Timestamp,
    ) {
        for call in as_each_method(rules, call) {
            let basis = rules.basis(PolicyRequest { actor, call: &call, time, history });
            if basis.is_empty() {
                self.add_action(rules, actor, &call, None);
            }
            for conditions in basis {
                self.add_action(rules, actor, &call, Some(conditions));
            }
        }
    }

    /// A call that no rule could name, or that no permit could help, is passed over.
    fn add_action(
        &mut self,
        rules: &Rules,
        actor: &Arc<Principal>,
        call: &Arc<Call>,
        basis: Option<String>,
    ) {
        if !can_be_permitted(rules, call) {
            return;
        }
        let key = (actor.agent.clone(), call.resource().to_owned(), call.action());
        let used = self.uses.entry(key).or_default().entry(basis).or_insert_with(|| Usage {
            actor: actor.clone(),
            sample: call.clone(),
            calls: 0,
            schemes: BTreeSet::new(),
            paths: BTreeSet::new(),
            refs: BTreeSet::new(),
            deletes: false,
            targets: BTreeSet::new(),
            folders: call.as_mcp().map(folders).unwrap_or_default(),
        });
        used.add(call);
    }

    pub fn is_empty(&self) -> bool {
        self.uses.is_empty()
    }

    /// The present folder, with its permits replaced by the learned ones.
    pub fn draft(&self, present: &Rules, simulator: &Simulator) -> Result<Draft> {
        let mut policy =
            String::from("// Drafted from recorded calls. Read it before you put it in force.\n");
        for ((agent, resource, action), uses) in &self.uses {
            for (number, (basis, used)) in (1..).zip(uses) {
                policy += &used.permit(agent, resource, action, number, basis.as_deref());
            }
        }
        policy +=
            "\n// Kept from the present policy: every forbid, and the permits that give labels.\n";
        for rule in
            present.rules.iter().filter(|rule| !matches!(rule.role, Role::Permit { label: None }))
        {
            let _ = write!(policy, "\n{}\n", present.rule_text(&rule.id).unwrap_or_default());
        }
        let mut snapshot = present.snapshot.clone();
        snapshot
            .files
            .retain(|path, _| FileKind::of(path) != FileKind::Cedar && !path.starts_with(SHADOW));
        snapshot.files.insert(POLICY.into(), policy);
        let drafted = Rules::compile(snapshot)?;
        let mut files = drafted.snapshot.files.clone();
        files.insert(TESTS.into(), self.tests(&drafted, simulator)?);
        let unreviewed = self.uses.values().filter(|uses| uses.contains_key(&None)).count();
        Ok(Draft { files, permits: self.uses.values().map(ByBasis::len).sum(), unreviewed })
    }

    /// A case for each permit, and for a host, a method and the tools that the run never used.
    fn tests(&self, drafted: &Rules, simulator: &Simulator) -> Result<String> {
        let verdict = |actor: &Principal, call: &Call| {
            Some(drafted.decide(actor, call, Timestamp::now()).ok()?.verdict)
        };
        let mut cases = Vec::new();
        for used in self.uses.values().flat_map(ByBasis::values) {
            let case = bare_case(&used.actor, &used.sample);
            let simplified = simulator.simulate(&case).ok();
            let simplified = simplified.and_then(|one| verdict(&one.actor, &one.call));
            // The case has no query, body or claims, which some rule may have needed.
            let faithful = simplified.filter(|got| {
                *got != Verdict::Deny
                    && verdict(&used.actor, &used.sample).is_none_or(|real| real == *got)
            });
            cases.extend(faithful.map(|verdict| TestCase { expect: Some(verdict.into()), ..case }));
        }
        let mut unused = BTreeSet::new();
        for ((agent, resource, _), uses) in &self.uses {
            let is_new = |resource: &str, action: &str| {
                !self.uses.contains_key(&(agent.clone(), resource.into(), action.into()))
            };
            unused.insert((agent, Some("GET https://unseen.invalid/".to_owned()), None));
            if uses.values().any(|used| used.sample.as_http().is_some())
                && is_new(resource, "DELETE")
            {
                unused.insert((agent, Some(format!("DELETE https://{resource}/")), None));
            }
            let mut tools = drafted.tools.all().map(|(id, _)| id);
            let tool = tools.find(|id| {
                id.split_once('/')
                    .is_some_and(|(server, _)| server == resource && is_new(server, id))
            });
            unused.extend(tool.map(|tool| (agent, None, Some(tool))));
        }
        cases.extend(unused.into_iter().map(|(agent, request, tool)| TestCase {
            agent: Some(agent.clone()),
            request,
            tool,
            expect: Some(Expected::Deny),
            ..TestCase::default()
        }));
        toml::to_string(&BTreeMap::from([("case", cases)])).into_diagnostic()
    }
}

impl Draft {
    /// The files that differ from the present folder's.
    pub fn is_learned(path: &str) -> bool {
        [POLICY, TESTS].contains(&path)
    }
}

pub(super) fn updates(http: &HttpCall) -> Vec<git::Update> {
    git::read(http).ok().flatten().map(|git| git.commands.updates).unwrap_or_default()
}

impl Usage {
    fn add(&mut self, call: &Call) {
        self.calls += 1;
        match call {
            Call::Http(http) => {
                self.schemes.insert(http.scheme.as_str());
                self.paths.insert(generalise(&http.path.normal().replace('*', STAR)));
                for update in updates(http) {
                    self.deletes |= update.deletes();
                    self.refs.insert(update.name);
                }
            }
            Call::Tunnel(tunnel) => drop(self.targets.insert(tunnel.port.to_string())),
            Call::Mcp(mcp) => {
                if let Some(target) = target(mcp) {
                    self.targets.insert(format!("{target:?}"));
                }
                let now = folders(mcp);
                self.folders.retain(|name, folder| {
                    let other = now.get(name).into_iter().flatten();
                    folder.truncate(folder.iter().zip(other).take_while(|(a, b)| a == b).count());
                    !folder.is_empty()
                });
            }
        }
    }

    fn conditions(&self, action: &str) -> Vec<String> {
        let mut all = Vec::new();
        if let [scheme] = Vec::from_iter(&self.schemes).as_slice() {
            all.push(format!("when {{ context.scheme == {scheme:?} }}"));
        }
        if !self.paths.is_empty() {
            let tests = shortened(&self.paths)
                .into_iter()
                .map(|path| format!("context.path like {path:?}").replace(STAR, r"\*"));
            all.push(format!("when {{\n  {}\n}}", tests.collect::<Vec<_>>().join(" ||\n  ")));
        }
        if !self.refs.is_empty() {
            let deletion = if self.deletes { "" } else { "context.git.deletion || " };
            let other = format!("!{}.contains(context.git.ref)", list(&self.refs));
            all.push(format!("unless {{ context has git.ref && ({deletion}{other}) }}"));
        }
        let attribute = match Kind::of_action(action).first() {
            Some(Kind::Tunnel) => "port",
            Some(Kind::Resource) => "uri",
            _ => "name",
        };
        if !self.targets.is_empty() {
            let targets = Vec::from_iter(self.targets.iter().cloned()).join(", ");
            all.push(format!("when {{ [{targets}].contains(context.{attribute}) }}"));
        }
        for (name, folder) in &self.folders {
            let pattern = format!("/{}/*", folder.join("/"));
            all.push(format!(
                "when {{ context.args has {name:?} && context.args[{name:?}] like {pattern:?} }}"
            ));
        }
        all
    }

    /// `number` counts the permits for this agent, resource and action.
    fn permit(
        &self,
        agent: &str,
        resource: &str,
        action: &str,
        number: usize,
        basis: Option<&str>,
    ) -> String {
        let mut note = format!("{} {}", self.calls, if self.calls == 1 { "call" } else { "calls" });
        if basis.is_none() {
            let _ = write!(note, ". REVIEW: {} denied for lack of a permit", self.calls);
        }
        let kind = if self.sample.host().is_some() { "Host" } else { "Server" };
        let name = match number {
            1 => format!("{agent} {action} {resource}"),
            _ => format!("{agent} {action} {resource} ({number})"),
        };
        let id = match name.len() <= 200 && text::line(&name) == name.trim() {
            true => format!("@id({name:?})\n"),
            false => String::new(),
        };
        let conditions: String =
            self.conditions(action).iter().flat_map(|one| ["\n", one]).chain(basis).collect();
        format!(
            "\n// {note}.\n{id}permit (principal == Agent::{agent:?}, action == Action::{action:?}, \
             resource == {kind}::{resource:?}){conditions};\n"
        )
    }
}

/// A test for the call, with no query, body or claims.
pub(super) fn bare_case(actor: &Principal, call: &Call) -> TestCase {
    let mut case = TestCase {
        agent: Some(actor.agent.clone()),
        groups: Some(actor.groups.clone()).filter(|groups| !groups.is_empty()),
        ..TestCase::default()
    };
    match call {
        Call::Http(http) => {
            let url = HttpCall { query: None, ..http.clone() }.url();
            case.request = Some(format!("{} {url}", call.action()));
            call.api().into_iter().for_each(|api| case.set_api(api.clone()));
            let refs = updates(http)
                .into_iter()
                .map(|one| if one.deletes() { format!(":{}", one.name) } else { one.name });
            case.push = http.path.raw().ends_with("/git-receive-pack").then(|| refs.collect());
        }
        Call::Tunnel(_) => case.request = Some(call.headline()),
        Call::Mcp(mcp @ McpCall { action: McpAction::Tool { .. }, .. }) => {
            case.tool = Some(call.action());
            let arguments =
                mcp.arguments().map(|json| json.text()).filter(|json| json.len() < 2000);
            case.args = arguments.map(|json| Json::Text(json.into()));
        }
        Call::Mcp(mcp) => {
            case.request = Some(format!(
                "{} {} {}",
                call.action(),
                mcp.server,
                target(mcp).unwrap_or_default()
            ));
        }
    }
    case
}

/// Whether a permit could name the call.
pub(super) fn can_be_permitted(rules: &Rules, call: &Call) -> bool {
    let action = call.action();
    let usable = match call {
        Call::Http(http) => {
            Shape::Path.fits(http.path.raw())
                && http.path.raw().is_ascii()
                && (http.websocket || !action.contains(char::is_lowercase))
        }
        Call::Mcp(McpCall { action: McpAction::Housekeeping, .. }) => false,
        Call::Mcp(McpCall { action: McpAction::Tool { .. }, .. }) => rules.tools.of(call).is_some(),
        _ => true,
    };
    usable && !Kind::of_action(&action).is_empty() && !action.contains('*')
}

/// The call under each method that it needs a permit for.
pub(super) fn as_each_method(rules: &Rules, call: &Arc<Call>) -> Vec<Arc<Call>> {
    let aliases = rules.aliases(call).unwrap_or_default().into_iter();
    let overrides = aliases
        .filter(|alias| !matches!(alias.cause, AliasCause::Upgrade | AliasCause::Unredacted));
    [call.clone()].into_iter().chain(overrides.map(|alias| Arc::new(alias.call))).collect()
}

fn target(call: &McpCall) -> Option<&str> {
    call.action.uri().or(call.action.name())
}
