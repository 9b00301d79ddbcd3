//! One action on one host or server, for each group of them that the rules cannot tell apart.

use std::collections::BTreeSet;

use super::places::Lists;
use crate::model::call::github;
use crate::model::{Call, Host, Principal};
use crate::policy::Rules;
use crate::policy::author::TestCase;
use crate::policy::destinations::{Destination, UNNAMED};
use crate::policy::facts::RequestEntities;
use crate::policy::rule::{METHODS, OTHER_ACTIONS, Resource, Rule, Source};

/// These differ in their default effects, or in what git and effects make of them.
const COMMON_METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

const APIS: [Source; 2] = [Source::Aws, Source::Kubernetes];

pub struct Target {
    pub action: String,
    pub resource: Resource,
    /// A bare call of this action.
    pub call: Call,
    pub entities: RequestEntities,
    /// Which of [`APIS`] its calls are read as. Apart, their rules' paths do not multiply with others'.
    pub api: Option<Source>,
}

#[derive(Default)]
struct Named {
    hosts: BTreeSet<String>,
    domains: BTreeSet<String>,
    servers: BTreeSet<String>,
    actions: BTreeSet<String>,
    apis: BTreeSet<Source>,
}

impl Target {
    pub fn new(action: &str, resource: Resource) -> Option<Self> {
        let call = case(action, &resource, "https", None, "/").call().ok()?;
        let nobody = Principal::imagined("", Vec::new(), Default::default());
        let entities = RequestEntities::new(&nobody, action, call.resource(), call.host()).ok()?;
        Some(Self { action: action.into(), resource, call, entities, api: None })
    }

    /// For whichever principal.
    pub fn is_in_scope(&self, rule: &Rule) -> bool {
        let is_address = self.call.host().is_some_and(|host| host.ip().is_some());
        let is_named = !is_address || !matches!(rule.scope.resource, Resource::Domain(_));
        is_named
            && rule.scope.resource.contains(&self.resource)
            && rule.scope.covers_action(&self.action)
    }

    pub fn is_github(&self) -> bool {
        self.call.as_http().is_some_and(github::is_github)
    }
}

/// `rest` is the path and the query, or for MCP the URI or the name.
pub fn case(
    action: &str,
    resource: &Resource,
    scheme: &str,
    port: Option<i64>,
    rest: &str,
) -> TestCase {
    let request = match resource {
        Resource::Host(host) => {
            let host = if host.contains(':') && !host.starts_with('[') {
                format!("[{host}]")
            } else {
                host.clone()
            };
            let own_port = port.filter(|port| *port != if scheme == "http" { 80 } else { 443 });
            match action {
                "tunnel" | "tcp" => format!("{action} {host}:{}", port.unwrap_or(443)),
                _ => {
                    let port = own_port.map(|port| format!(":{port}")).unwrap_or_default();
                    format!("{action} {scheme}://{host}{port}{rest}")
                }
            }
        }
        Resource::Server(server) if !action.contains('/') => format!("{action} {server} {rest}"),
        _ => return TestCase { tool: Some(action.into()), ..TestCase::default() },
    };
    TestCase { request: Some(request.trim_end().into()), ..TestCase::default() }
}

impl Named {
    fn add_rule(&mut self, rule: &Rule) {
        self.actions.extend(rule.scope.actions.iter().cloned());
        match &rule.scope.resource {
            Resource::Host(name) => self.hosts.insert(name.clone()),
            Resource::Domain(name) => self.domains.insert(name.clone()),
            Resource::Server(name) => self.servers.insert(name.clone()),
            Resource::Any | Resource::AnyHost | Resource::AnyServer => false,
        };
        for (ty, id) in rule.condition.entities() {
            match ty.as_str() {
                "Host" => self.hosts.insert(id),
                "Domain" => self.domains.insert(id),
                "Server" => self.servers.insert(id),
                "Action" => self.actions.insert(id),
                _ => false,
            };
        }
        self.apis.extend(APIS.into_iter().filter(|api| rule.reads(*api)));
        if rule.reads(Source::Github) {
            self.hosts.extend(github::HOSTS.map(String::from));
        }
    }

    fn add(&mut self, rules: &Rules) {
        let entries = rules.effects.entries();
        let conditions = entries.iter().flat_map(|entry| &entry.when);
        rules.rules.iter().chain(conditions).for_each(|rule| self.add_rule(rule));
        self.actions.extend(entries.iter().flat_map(|entry| entry.actions.clone()));
        self.actions.extend(rules.tools.all().map(|(id, _)| id));
        self.servers.extend(rules.tools.0.keys().cloned());
        for (name, is_domain) in rules.effects.hosts() {
            if is_domain { &mut self.domains } else { &mut self.hosts }.insert(name.into());
        }
    }

    /// Hosts that are not named differ only by their domains, and by the lists that have them.
    fn hosts(&self, sides: [&Rules; 2], lists: &Lists) -> Vec<String> {
        let domains = self.domains.iter().map(String::as_str).chain(["example", "internal"]);
        let listed =
            sides.iter().flat_map(|side| side.known.samples().chain(side.private.samples()));
        let listed = BTreeSet::from_iter(listed.filter_map(|sample| match sample {
            Destination::Host(name) => Some(name),
            _ => None,
        }));
        // The rules may name those two endings, but not these: one is public, and one private.
        let outside = [format!("{UNNAMED}.{UNNAMED}"), UNNAMED.into()];
        let others =
            domains.map(|domain| format!("{UNNAMED}.{domain}")).chain(listed).chain(outside);
        let mut seen = BTreeSet::new();
        let is_new = |name: &String| {
            let host = name.parse::<Host>().ok();
            let domain = host.iter().flat_map(Host::domains).find_map(|it| self.domains.get(it));
            let private = sides.map(|side| side.is_private(name));
            let listing = lists.of(&Destination::Host(name.clone()));
            !self.hosts.contains(name) && seen.insert((domain, private, listing))
        };
        self.hosts.iter().cloned().chain(others.filter(is_new)).collect()
    }
}

/// One made-up name stands for all that the rules do not name, so they must not be able to tell it apart.
pub fn check_names(sides: [&Rules; 2]) -> miette::Result<()> {
    const MAX_DOMAIN_BYTES: usize = 240;
    let mut named = Named::default();
    sides.iter().for_each(|side| named.add(side));
    let listed = sides.iter().flat_map(|side| side.known.entries().chain(side.private.entries()));
    let mut names =
        [&named.hosts, &named.domains, &named.servers].into_iter().flatten().chain(listed);
    match names.find(|name| name.contains(UNNAMED) || name.len() > MAX_DOMAIN_BYTES) {
        Some(name) => miette::bail!(
            "nothing can be proved of rules that name {name:?}, since it is too long or has {UNNAMED:?} in it"
        ),
        None => Ok(()),
    }
}

/// Those on which either side has a rule.
pub fn all(sides: [&Rules; 2], lists: &Lists) -> Vec<Target> {
    let mut named = Named::default();
    sides.iter().for_each(|side| named.add(side));
    let rare = METHODS.into_iter().filter(|method| !COMMON_METHODS.contains(method));
    let (rare, mut unnamed): (Vec<_>, Vec<_>) = rare.partition(|it| named.actions.contains(*it));
    unnamed.push("OTHER");
    unnamed.truncate(1);
    let on_hosts = [&COMMON_METHODS[..], &rare, &unnamed, &["websocket", "tunnel", "tcp"]].concat();
    let mut pairs = Vec::new();
    for host in named.hosts(sides, lists) {
        pairs.extend(on_hosts.iter().map(|action| (*action, Resource::Host(host.clone()))));
    }
    for server in named.servers.iter().map(String::as_str).chain([UNNAMED]) {
        let others = OTHER_ACTIONS.iter().filter(|(_, kind)| kind.is_mcp()).map(|(name, _)| *name);
        let is_tool =
            |id: &&str| id.split_once('/').is_some_and(|(own, tool)| own == server && tool != "*");
        let tools = named.actions.iter().map(String::as_str).filter(is_tool);
        pairs.extend(tools.chain(others).map(|action| (action, Resource::Server(server.into()))));
    }
    let apis = [None].into_iter().chain(named.apis.iter().copied().map(Some));
    let each = apis.flat_map(|api| {
        let targets =
            pairs.iter().filter_map(|(action, resource)| Target::new(action, resource.clone()));
        targets
            .filter(move |it| api.is_none() || it.call.as_http().is_some())
            .map(move |it| Target { api, ..it })
    });
    let mut all = Vec::from_iter(each);
    // The first example of an API's call is the one that is shown, and no named host should own it.
    let any_host = Resource::Host(format!("{UNNAMED}.example"));
    all.sort_by_key(|it| (it.api, it.api.is_some() && it.resource != any_host));
    all
}
