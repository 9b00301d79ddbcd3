//! Where agents and runs are read: in the gateway's own store, or from a console as a named person.

use std::path::Path;

use miette::{Result, miette};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::app::Config;
use crate::audit::{Filter, Reader};
use crate::cli::approvals::remote::{Address, Remote};
use crate::cli::audit::Deployment;
use crate::keys::State;
use crate::policy::Rules;
use crate::present::agents::{AgentDetail, AgentList, Directory};
use crate::present::figures::Period;
use crate::present::runs::{RunList, RunQuery};
use crate::present::story::{self, Depth, PageQuery, Story};
use crate::store::{self, activity};

pub enum Source {
    Host(Box<Host>),
    Remote(Remote),
}

pub struct Host {
    deployment: Deployment,
    reading: OnceCell<()>,
}

impl Source {
    pub async fn open(config: &Path, address: Address) -> Result<Self> {
        if let Some(remote) = address.remote()? {
            return Ok(Self::Remote(remote));
        }
        let config = Config::load(config)?;
        let deployment =
            Deployment { state: State::current_or_new(&config.store()).await?, config };
        Ok(Self::Host(Host { deployment, reading: OnceCell::new() }.into()))
    }

    pub async fn agents(&self, period: Period, skip: i64) -> Result<AgentList> {
        match self {
            Self::Host(host) => {
                host.look_up(period, async |all, reader| all.list(reader, skip).await).await
            }
            Self::Remote(remote) => {
                remote.get(&["agents"], &json!({ "period": period, "skip": skip })).await
            }
        }
    }

    pub async fn agent(&self, name: &str, period: Period) -> Result<AgentDetail> {
        let host = match self {
            Self::Host(host) => host,
            Self::Remote(remote) => {
                return remote.get(&["agents", name], &[("period", period)]).await;
            }
        };
        host.record_reading(&Filter::default()).await?;
        let found = host.look_up(period, async |all, reader| all.detail(reader, name, true).await);
        found.await?.ok_or_else(|| {
            miette!(
                help = "`tollhouse agents` lists them.",
                "no agent named {name:?} is configured or has been seen"
            )
        })
    }

    pub async fn runs(&self, query: &RunQuery) -> Result<RunList> {
        let host = match self {
            Self::Host(host) => host,
            Self::Remote(remote) => return remote.get(&["runs"], query).await,
        };
        let wanted = query.check().map_err(miette::Report::msg)?;
        host.record_reading(&Filter::default()).await?;
        Ok(RunList::load(&mut host.reader().await?, &wanted, true).await?)
    }

    pub async fn story(&self, actor: &str, after: &str, is_full: bool) -> Result<Story> {
        let host = match self {
            Self::Host(host) => host,
            Self::Remote(remote) => {
                return remote
                    .get(&["runs", actor], &json!({ "after": after, "full": is_full }))
                    .await;
            }
        };
        let page = PageQuery { after: after.into(), ..PageQuery::default() };
        let page = page.check().map_err(miette::Report::msg)?;
        let depth = if is_full { Depth::Whole } else { Depth::Brief };
        host.record_reading(&Filter::actor(actor)).await?;
        let story = Story::load(&mut host.reader().await?, actor, &page, depth).await?;
        story.ok_or_else(|| {
            miette!(help = "`tollhouse runs` lists them.", "the log has no run {actor:?}")
        })
    }

    pub async fn version(&self, actor: &str) -> Result<Value> {
        match self {
            Self::Host(host) => {
                let state = &host.deployment.state;
                state.keys.refresh(&state.store).await?;
                Ok(story::version(&mut Reader::open(state).await?, actor).await?.into())
            }
            Self::Remote(remote) => remote.get(&["runs", actor, "version"], &()).await,
        }
    }
}

impl Host {
    async fn reader(&self) -> store::Result<Reader> {
        activity::update(&self.deployment.state.store).await?;
        Reader::open(&self.deployment.state).await
    }

    /// Once for each command.
    async fn record_reading(&self, filter: &Filter) -> Result<()> {
        self.reading.get_or_try_init(|| self.deployment.record_reading(filter)).await.copied()
    }

    async fn look_up<T>(
        &self,
        period: Period,
        find: impl AsyncFnOnce(&Directory, &mut Reader) -> store::Result<T>,
    ) -> Result<T> {
        let Deployment { config, state } = &self.deployment;
        let rules = &Rules::load(config.snapshot(&config.policies())?)?;
        let freezes =
            store::freezes::all(&state.store).await?.into_iter().map(|it| it.scope).collect();
        let directory = Directory { inventory: &config.inventory(), rules, freezes, period };
        Ok(find(&directory, &mut self.reader().await?).await?)
    }
}
