//! Tells webhooks and Slack about holds, through an outbox that commits with each change.

mod courier;
mod slack;
mod webhook;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::{Config, Hold, HoldState, Holds};
use crate::audit::Batch;
use crate::config::Template;
use crate::store::{self, outbox};
pub use courier::{check, start};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Happening {
    Pending,
    Reminder,
    Approved,
    Rejected,
    Expired,
}

/// `[approval.notify.<name>]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReceiverConfig {
    url: Spanned<Template>,
    #[serde(default)]
    format: Format,
    secret: Option<Spanned<Template>>,
    /// Unset, it hears of every group's holds.
    groups: Option<BTreeSet<String>>,
    /// Unset, it hears of everything.
    events: Option<BTreeSet<Happening>>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Webhook,
    Slack,
}

impl Happening {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Reminder => "reminder",
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
        }
    }
}

impl Config {
    /// The names of the receivers that want to hear of this.
    fn listeners<'a>(&'a self, event: Happening, hold: &'a Hold) -> Vec<&'a str> {
        let listens = |receiver: &ReceiverConfig| {
            let is_asked =
                |groups: &BTreeSet<_>| hold.needs.iter().any(|n| groups.contains(&n.group));
            receiver.events.as_ref().is_none_or(|events| events.contains(&event))
                && receiver.groups.as_ref().is_none_or(is_asked)
        };
        self.notify.iter().filter(|(_, to)| listens(to)).map(|(name, _)| name.as_str()).collect()
    }
}

impl Holds {
    /// Records that the hold has entered its present state, and queues word of it.
    pub(super) async fn announce(&self, batch: &mut Batch, hold: &Hold) -> store::Result<()> {
        batch.push(hold.entry());
        match hold.state {
            HoldState::Pending => self.post(batch, Happening::Pending, hold).await,
            HoldState::Approved => self.post(batch, Happening::Approved, hold).await,
            HoldState::Rejected => self.post(batch, Happening::Rejected, hold).await,
            // The end of a rejection is no news.
            HoldState::Expired if hold.rejected_by.is_none() => {
                self.post(batch, Happening::Expired, hold).await
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn post(
        &self,
        batch: &mut Batch,
        event: Happening,
        hold: &Hold,
    ) -> store::Result<()> {
        let delay =
            if event == Happening::Reminder { self.config.remind.0 } else { Duration::ZERO };
        for receiver in self.config.listeners(event, hold) {
            outbox::add(batch.connection(), receiver, event, &hold.id, delay).await?;
        }
        Ok(())
    }
}
