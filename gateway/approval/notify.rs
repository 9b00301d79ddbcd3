//! Tells webhooks and Slack about holds, through an outbox that commits with each change.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::{Config, Holds};
use crate::audit::Batch;
use crate::base::config::Template;
use crate::model::{Hold, HoldEvent, HoldState};
use crate::store::{self, outbox};

/// `[approval.notify.<name>]`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReceiverConfig {
    pub url: Spanned<Template>,
    #[serde(default)]
    pub format: Format,
    pub secret: Option<Spanned<Template>>,
    /// Unset, it hears of every group's holds.
    pub groups: Option<BTreeSet<String>>,
    /// Unset, it hears of everything.
    pub events: Option<BTreeSet<HoldEvent>>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Webhook,
    Slack,
}

impl Config {
    /// The names of the receivers that want to hear of this.
    fn listeners<'a>(&'a self, event: HoldEvent, hold: &'a Hold) -> Vec<&'a str> {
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
            HoldState::Pending => self.post(batch, HoldEvent::Pending, hold).await,
            HoldState::Approved => self.post(batch, HoldEvent::Approved, hold).await,
            HoldState::Rejected => self.post(batch, HoldEvent::Rejected, hold).await,
            // The end of a rejection is no news.
            HoldState::Expired if hold.rejected_by.is_none() => {
                self.post(batch, HoldEvent::Expired, hold).await
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn post(
        &self,
        batch: &mut Batch,
        event: HoldEvent,
        hold: &Hold,
    ) -> store::Result<()> {
        let delay =
            if event == HoldEvent::Reminder { self.config.remind.0 } else { Duration::ZERO };
        for receiver in self.config.listeners(event, hold) {
            outbox::add(batch.connection(), receiver, event, &hold.id, delay).await?;
        }
        Ok(())
    }
}
