//! Every agent that is configured or has been seen: what it did, what it can reach, and what it never needed.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::figures::{Figures, Period, Series};
use super::runs::RunView;
use super::task;
use crate::audit::Reader;
use crate::model::{Content, Principal, Scope};
use crate::policy::Rules;
use crate::policy::reach::{Permit, Resource};
use crate::store::activity::Ranking;
use crate::store::activity::figures::{Ranked, Window};
use crate::store::activity::runs::{self, AgentRuns, RunFilter};
use crate::store::{Connection, Result};

const PAGE: i64 = 50;
const PEOPLE_IN_LIST: i64 = 3;
const MAX_NAMES: i64 = 100;
/// How many of an agent's newest runs are shown, and asked for their groups and sign-ins.
const NEWEST_RUNS: i64 = 10;

/// What the config says of agents. It holds no secret.
#[derive(Debug, Default)]
pub struct Inventory {
    /// By the agent's name.
    pub groups: BTreeMap<String, Vec<String>>,
    pub credentials: Vec<CredentialUse>,
}

#[derive(Debug, Clone)]
pub struct CredentialUse {
    pub place: Resource,
    /// `None` for all.
    pub agents: Option<Vec<String>>,
    pub description: String,
    /// For a `[[credential]]`, which is listed under its host and under each MCP server there.
    pub host: Option<String>,
}

/// What agents are looked up in. The caller has brought the counts up to date.
pub struct Directory<'a> {
    pub inventory: &'a Inventory,
    pub rules: &'a Rules,
    pub freezes: Vec<Scope>,
    pub period: Period,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentList {
    pub agents: Vec<AgentView>,
    /// The `skip` of the next page.
    pub next: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentView {
    #[serde(flatten)]
    pub known: AgentRuns,
    /// Whether the config or a permit names it.
    pub is_configured: bool,
    pub is_frozen: bool,
    pub issuers: Vec<String>,
    /// Some of the people that it has acted for, and how many there are.
    pub people: Vec<String>,
    pub people_count: i64,
    #[serde(flatten)]
    pub series: Series,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AgentDetail {
    #[serde(flatten)]
    pub agent: AgentView,
    #[serde(flatten)]
    pub figures: Figures,
    /// From the config, the tokens of its newest runs, and the permits that it has used.
    pub groups: BTreeSet<String>,
    pub reach: Vec<Reach>,
    /// Its most frequent calls that were sent, of all time, and how many kinds there are.
    pub used: Vec<Used>,
    pub used_count: i64,
    pub permits: Vec<PermitUse>,
    pub newest_runs: Vec<RunView>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reach {
    pub place: String,
    /// What the permits allow there, in a few words.
    pub actions: String,
    pub permits: Vec<String>,
    pub credentials: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Used {
    /// Both are empty for those too rare to be counted apart.
    pub action: String,
    pub resource: String,
    pub calls: i64,
    pub latest: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PermitUse {
    pub id: String,
    /// Its file and line.
    pub source: String,
    pub allows: String,
    pub calls: i64,
    pub latest: Option<Timestamp>,
    pub is_unused: bool,
}

impl Directory<'_> {
    pub async fn list(&self, reader: &mut Reader, skip: i64) -> Result<AgentList> {
        let mut agents = self.views(reader, "", skip, PEOPLE_IN_LIST).await?;
        let next = (agents.len() as i64 > PAGE).then(|| skip.saturating_add(PAGE));
        agents.truncate(PAGE as usize);
        Ok(AgentList { agents, next })
    }

    /// The caller has recorded the reading, if it wants the runs' tasks.
    pub async fn detail(
        &self,
        reader: &mut Reader,
        name: &str,
        with_tasks: bool,
    ) -> Result<Option<AgentDetail>> {
        let found = self.views(reader, name, 0, MAX_NAMES).await?.pop();
        let Some(agent) = found.filter(|agent| agent.known.name == name) else { return Ok(None) };
        let all_time = Window::all_time(name);
        let mut lent = reader.db().await?;
        let db = lent.get();
        let figures = Figures::load(db, self.period.window(name)).await?;
        let used = all_time.top(db, Ranking::Used, MAX_NAMES).await?;
        let used_count = all_time.size(db, Ranking::Used).await?;
        let uses = all_time.top(db, Ranking::Permit, i64::MAX).await?;
        let unnamed = all_time.top(db, Ranking::HeldUnderSomePermit, i64::MAX).await?;
        let newest =
            RunFilter { agent: name, ..RunFilter::default() }.newest(db, NEWEST_RUNS).await?;
        drop(lent);

        let mut groups =
            BTreeSet::from_iter(self.inventory.groups.get(name).cloned().unwrap_or_default());
        let mut in_tokens = BTreeSet::new();
        for run in &newest {
            if let Some(Content::Call { actor, .. }) =
                task::content(reader, run.first.call.as_ref()).await?
            {
                in_tokens.extend(actor.groups.iter().cloned());
            }
            in_tokens.extend(
                task::last_token(reader, &run.subject.actor)
                    .await?
                    .iter()
                    .flat_map(|it| it.groups.clone()),
            );
        }
        // A token is content, so only what the rules make of it is shown.
        groups.extend(in_tokens.intersection(&self.rules.groups_named()).cloned());
        // These outlast an erasure.
        groups.extend(uses.iter().filter_map(|permit| self.rules.group_of(&permit.name)));
        let actor = Principal::imagined(name, groups.iter().cloned().collect(), Default::default());
        let permits = self.rules.permits_for(&actor);
        let uses = BTreeMap::from_iter(uses.iter().map(|it| (it.name.as_str(), it)));
        let mut sign_ins = lent_credentials(reader, &newest).await?;
        if !with_tasks {
            // A run's start is content, so it must not bring a host to light.
            sign_ins.retain(|it| permits.iter().any(|permit| permit.places.contains(&it.place)));
        }
        Ok(Some(AgentDetail {
            agent,
            figures,
            groups,
            reach: self.reach(name, &permits, &sign_ins),
            used: used.iter().map(Used::of).collect(),
            used_count,
            permits: permits
                .iter()
                .map(|it| PermitUse::of(it, uses.get(it.id()).copied(), &unnamed))
                .collect(),
            newest_runs: RunView::load_all(reader, newest, with_tasks).await?,
        }))
    }

    async fn views(
        &self,
        reader: &mut Reader,
        only: &str,
        skip: i64,
        people: i64,
    ) -> Result<Vec<AgentView>> {
        let mut configured = self.rules.agents_named();
        configured.extend(self.inventory.groups.keys().cloned());
        configured
            .extend(self.inventory.credentials.iter().flat_map(|it| it.agents.clone()).flatten());
        let dialect = reader.state().store.dialect();
        let mut lent = reader.db().await?;
        let mut views = Vec::new();
        for known in runs::agents(lent.get(), dialect, &configured, only, skip, PAGE + 1).await? {
            let is_configured = configured.contains(&known.name);
            views.push(self.view(lent.get(), known, is_configured, people).await?);
        }
        Ok(views)
    }

    async fn view(
        &self,
        db: &mut Connection,
        known: AgentRuns,
        is_configured: bool,
        people: i64,
    ) -> Result<AgentView> {
        let all_time = Window::all_time(&known.name);
        let issuer = |name: String| if name.is_empty() { "built-in".into() } else { name };
        let scopes = [Scope::Agent(known.name.clone()), Scope::Everything];
        Ok(AgentView {
            is_configured,
            is_frozen: scopes.iter().any(|scope| self.freezes.contains(scope)),
            issuers: all_time
                .names(db, Ranking::Issuer, MAX_NAMES)
                .await?
                .into_iter()
                .map(issuer)
                .collect(),
            people: all_time.names(db, Ranking::Person, people).await?,
            people_count: all_time.size(db, Ranking::Person).await?,
            series: Series::load(db, self.period, &known.name).await?,
            known,
        })
    }

    fn reach(&self, agent: &str, permits: &[Permit], lent: &[CredentialUse]) -> Vec<Reach> {
        let is_for_agent = |it: &&CredentialUse| {
            it.agents.as_ref().is_none_or(|all| all.iter().any(|it| it == agent))
        };
        let credentials =
            Vec::from_iter(self.inventory.credentials.iter().filter(is_for_agent).chain(lent));
        let named = permits.iter().flat_map(|permit| &permit.places);
        let places = BTreeSet::from_iter(named.chain(credentials.iter().map(|it| &it.place)));
        let reach = |place: &Resource| {
            let own = credentials.iter().filter(|credential| credential.place == *place);
            let permits = permits.iter().filter(|permit| permit.reaches(place));
            let (some, all): (Vec<_>, Vec<_>) = permits.clone().partition(|it| it.has_conditions());
            let [all, some] = [all, some]
                .map(|permits| BTreeSet::from_iter(permits.into_iter().flat_map(actions_of)));
            let some = some.difference(&all).map(|action| format!("{action} under conditions"));
            Reach {
                actions: Vec::from_iter(all.iter().cloned().chain(some)).join(", "),
                place: place.to_string(),
                permits: permits.map(|permit| permit.id().into()).collect(),
                credentials: own.map(|credential| credential.description.clone()).collect(),
            }
        };
        places.into_iter().map(reach).filter(|reach| !reach.permits.is_empty()).collect()
    }
}

/// The sign-ins that these runs lent the gateway, once for each host.
async fn lent_credentials(reader: &mut Reader, runs: &[runs::Run]) -> Result<Vec<CredentialUse>> {
    let mut hosts = BTreeSet::new();
    for run in runs {
        if let Some(Content::Run(start)) = task::content(reader, run.first.start.as_ref()).await? {
            hosts.extend(start.lent_for.iter().cloned());
        }
    }
    let credential = |host: String| CredentialUse {
        place: Resource::Host(host),
        agents: None,
        description: "a sign-in lent by the person who starts the run".into(),
        host: None,
    };
    Ok(hosts.into_iter().map(credential).collect())
}

fn actions_of(permit: &Permit) -> Vec<String> {
    match permit.actions() {
        [] => vec!["Anything".into()],
        actions => actions.into(),
    }
}

impl AgentView {
    /// In a few words.
    pub fn acts_for(&self) -> String {
        let others = self.people_count - self.people.len() as i64;
        let others = (others > 0).then(|| format!(" and {others} more"));
        self.people.join(", ") + &others.unwrap_or_default()
    }
}

impl AgentDetail {
    pub fn unused(&self) -> Vec<&PermitUse> {
        self.permits.iter().filter(|permit| permit.is_unused).collect()
    }

    pub fn in_use(&self) -> Vec<&PermitUse> {
        self.permits.iter().filter(|permit| !permit.is_unused).collect()
    }
}

impl Used {
    fn of(ranked: &Ranked) -> Self {
        let (action, resource) = ranked.name.rsplit_once(' ').unwrap_or((&ranked.name, ""));
        Self {
            action: action.into(),
            resource: resource.into(),
            calls: ranked.count,
            latest: ranked.latest,
        }
    }

    pub fn name(&self) -> String {
        match &self.action {
            action if action.is_empty() => "rarer calls".into(),
            tool if tool.contains('/') => tool.clone(),
            action => format!("{action} {}", self.resource),
        }
    }
}

impl PermitUse {
    /// `unnamed` are the held calls whose records name no permit.
    fn of(permit: &Permit, uses: Option<&Ranked>, unnamed: &[Ranked]) -> Self {
        let could_be_used =
            unnamed.iter().map(Used::of).any(|it| permit.could_cover(&it.action, &it.resource));
        let actions = actions_of(permit).join(", ");
        let places = Vec::from_iter(permit.places.iter().map(Resource::to_string)).join(", ");
        let conditions = if permit.has_conditions() { ", under conditions" } else { "" };
        Self {
            id: permit.id().into(),
            source: permit.source(),
            allows: format!("{actions} on {places}{conditions}"),
            calls: uses.map_or(0, |uses| uses.count),
            latest: uses.map(|uses| uses.latest),
            is_unused: uses.is_none() && !could_be_used && !permit.gives_label(),
        }
    }
}
