//! Where a command acts: on the gateway's own store, or on a console as a named person.

use std::path::Path;

use miette::{Result, miette};

use super::remote::{Address, Remote};
use crate::app::Config;
use crate::approval::{Ballot, Choice, Holds, VoteError, Voter};
use crate::audit::Log;
use crate::cli::own_log::with_log;
use crate::freeze;
use crate::freeze::Frozen;
use crate::keys::State;
use crate::model::{Freeze, Hold, Scope};
use crate::present::detail::{self, Detail};
use crate::present::grant::GrantView;
use crate::present::hold::View;
use crate::store;

pub enum ApprovalBackend {
    Host(Box<Host>),
    Remote(Remote),
}

pub struct Host {
    config: Config,
    state: State,
}

impl ApprovalBackend {
    pub async fn open(config: &Path, address: Address) -> Result<Self> {
        if let Some(remote) = address.remote()? {
            return Ok(Self::Remote(remote));
        }
        let config = Config::load(config)?;
        Ok(Self::Host(Host { state: State::current(&config.store()).await?, config }.into()))
    }

    pub async fn pending(&self) -> Result<Vec<View>> {
        match self {
            Self::Host(host) => host.views(store::holds::pending(&host.state.store).await?).await,
            Self::Remote(remote) => remote.pending().await,
        }
    }

    pub async fn unsent(&self) -> Result<Vec<View>> {
        match self {
            Self::Host(host) => host.views(store::holds::unsent(&host.state.store).await?).await,
            Self::Remote(remote) => remote.unsent().await,
        }
    }

    pub async fn detail(&self, id: &str) -> Result<Detail> {
        match self {
            Self::Host(host) => {
                let hold = detail::with_evidence(&host.state, host.hold(id).await?).await?;
                Ok(Detail::load(&host.state, &hold, &Voter::host()).await?)
            }
            Self::Remote(remote) => remote.detail(id).await,
        }
    }

    pub async fn reply(&self, id: &str) -> Result<String> {
        let host = match self {
            Self::Host(host) => host,
            Self::Remote(remote) => return remote.reply(id).await,
        };
        let (hold, by) = (host.hold(id).await?, Voter::host().name);
        let reply = host.change(async |log, _| Ok(detail::reply(log, &hold, &by).await?)).await?;
        reply.ok_or_else(|| miette!("this hold's call has no reply"))
    }

    pub async fn grants(&self) -> Result<Vec<GrantView>> {
        let state = match self {
            Self::Host(host) => &host.state,
            Self::Remote(remote) => return remote.grants().await,
        };
        let active = store::grants::active(&mut *state.store.connection().await?).await?;
        Ok(GrantView::load_all(state, active).await?)
    }

    pub async fn revoke(&self, id: &str) -> Result<GrantView> {
        let host = match self {
            Self::Host(host) => host,
            Self::Remote(remote) => return remote.revoke(id).await,
        };
        let by = Voter::host().name;
        let grant =
            host.change(async |_, holds| Ok(holds.revoke(&holds.grant(id).await?, &by).await?));
        Ok(GrantView::load(&host.state, grant.await?).await?)
    }

    pub async fn vote(&self, id: &str, digest: Option<String>, choice: Choice) -> Result<View> {
        let host = match self {
            Self::Host(host) => host,
            Self::Remote(remote) => return remote.vote(id, digest, choice).await,
        };
        let ballot = Ballot { hold: id, digest: digest.as_deref(), voter: &Voter::host(), choice };
        let hold = host.change(async |_, holds| Ok(holds.vote(ballot).await?)).await?;
        Ok(View::load(&host.state, &hold).await?)
    }

    pub async fn freezes(&self) -> Result<Vec<Freeze>> {
        match self {
            Self::Host(host) => Ok(store::freezes::all(&host.state.store).await?),
            Self::Remote(remote) => remote.freezes().await,
        }
    }

    pub async fn freeze(&self, scope: &Scope) -> Result<Frozen> {
        let by = Voter::host().name;
        match self {
            Self::Host(host) => {
                host.change(async |log, holds| Ok(freeze::freeze(log, holds, scope, &by).await?))
                    .await
            }
            Self::Remote(remote) => remote.freeze(scope).await,
        }
    }

    pub async fn thaw(&self, scope: &Scope) -> Result<()> {
        let by = Voter::host().name;
        match self {
            Self::Host(host) => {
                host.change(async |log, _| Ok(freeze::thaw(log, scope, &by).await?)).await
            }
            Self::Remote(remote) => remote.thaw(scope).await,
        }
    }
}

impl Host {
    async fn views(&self, holds: Vec<Hold>) -> Result<Vec<View>> {
        let mut views = Vec::new();
        for hold in holds {
            views.push(View::load(&self.state, &hold).await?);
        }
        Ok(views)
    }

    async fn hold(&self, id: &str) -> Result<Hold> {
        let hold = store::holds::get(&mut *self.state.store.connection().await?, id).await?;
        Ok(hold.ok_or(VoteError::NoSuchHold)?)
    }

    async fn change<T>(&self, work: impl AsyncFnOnce(&Log, &Holds) -> Result<T>) -> Result<T> {
        let Self { config, state } = self;
        with_log(config, state, async |log| {
            work(log, &Holds::new(state, log, &config.approval, &config.limits)).await
        })
        .await
    }
}
