//! Empties the outbox. Each receiver has a courier of its own, so a dead one delays no other.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use http::header::CONTENT_TYPE;
use jiff::{SignedDuration, Timestamp};
use secrecy::ExposeSecret;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{Format, Happening, ReceiverConfig, slack, webhook};
use crate::approval::{HoldState, Holds, View};
use crate::audit::Entry;
use crate::config::Config;
use crate::identity::is_secure;
use crate::store;
use crate::store::outbox::{self, Letter};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);
/// After this, another gateway sends what a crashed one had taken.
const LEASE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const GIVE_UP_AFTER: SignedDuration = SignedDuration::from_hours(72);

struct Courier {
    holds: Arc<Holds>,
    client: reqwest::Client,
    console: String,
    name: String,
    /// Slack's is a secret, so it is never logged.
    url: Url,
    style: Style,
}

enum Style {
    Webhook(Box<hmac::Key>),
    Slack,
}

/// Starts sending until `stopping` is cancelled. Messages link to the console at `console`.
pub fn start(
    holds: &Arc<Holds>,
    config: &Config,
    client: &reqwest::Client,
    console: &str,
    stopping: &CancellationToken,
) -> miette::Result<()> {
    for (name, receiver) in &config.approval.notify {
        let (url, style) = checked(receiver, config)?;
        let (holds, client, console) = (holds.clone(), client.clone(), console.into());
        let courier = Courier { holds, client, console, name: name.to_string(), url, style };
        tokio::spawn(stopping.clone().run_until_cancelled_owned(courier.run()));
    }
    Ok(())
}

pub fn check(config: &Config) -> miette::Result<()> {
    config.approval.notify.values().try_for_each(|receiver| checked(receiver, config).map(drop))
}

fn checked(receiver: &ReceiverConfig, config: &Config) -> miette::Result<(Url, Style)> {
    let error = |message, remedy| config.error(receiver.url.span(), message, remedy);
    let url = config.expand(&receiver.url)?.expose_secret().trim().parse().ok();
    let url = url.filter(is_secure).ok_or_else(|| {
        error("this is not an https:// URL", "Plain http:// is accepted only on loopback.")
    })?;
    if receiver.groups.as_ref().is_some_and(|groups| groups.is_empty())
        || receiver.events.as_ref().is_some_and(|events| events.is_empty())
    {
        let remedy = "Leave out `groups` or `events` to hear of all, or remove the receiver.";
        return Err(error("an empty list means that this receiver hears nothing", remedy));
    }
    let make_one = "Give it secret = \"whsec_…\", where … is from `openssl rand -base64 32`.";
    let style = match (receiver.format, &receiver.secret) {
        (Format::Slack, None) => Style::Slack,
        (Format::Slack, Some(_)) => return Err(error("Slack takes no secret", "Remove it.")),
        (Format::Webhook, None) => return Err(error("this webhook has no secret", make_one)),
        (Format::Webhook, Some(secret)) => {
            let key = webhook::key(config.expand(secret)?.expose_secret()).ok_or_else(|| {
                config.error(secret.span(), "this is not 24 or more bytes in base64", make_one)
            })?;
            Style::Webhook(key.into())
        }
    };
    Ok((url, style))
}

impl Courier {
    async fn run(self) {
        loop {
            let sent = self.deliver_one().await.unwrap_or_else(|error| {
                tracing::debug!("cannot use the outbox: {error}");
                false
            });
            if !sent {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
    }

    /// Returns whether to go straight on to the next.
    async fn deliver_one(&self) -> store::Result<bool> {
        let Holds { state, log, config, .. } = &*self.holds;
        let Some(letter) = outbox::take(&state.store, &self.name, LEASE).await? else {
            return Ok(false);
        };
        let is_reminder = letter.event == Happening::Reminder;
        let hold = self.holds.get(&letter.hold).await?;
        let hold = hold.filter(|hold| !is_reminder || hold.state == HoldState::Pending);
        if let Some(hold) = &hold
            && let Err(error) = self.send(&letter, &hold.view(state).await?).await
        {
            let (name, error) = (&self.name, miette::Report::from_err(error));
            tracing::warn!("cannot notify {name} (attempt {}): {error:#}", letter.attempts);
            if Timestamp::now().duration_since(letter.happened) < GIVE_UP_AFTER {
                let pause = Duration::from_secs(1 << (letter.attempts - 1).clamp(0, 10));
                outbox::put_off(&state.store, &letter.id, pause.min(LONGEST_PAUSE)).await?;
                return Ok(false);
            }
            let lost = format!("{name} {} {}", letter.event.as_str(), letter.hold);
            log.append(Entry::admin("drop_notification", None, Some(&lost))).await?;
        }
        let mut transaction = state.store.begin().await?;
        if outbox::remove(&mut transaction, &letter.id).await? && is_reminder && hold.is_some() {
            let again = config.remind.0;
            outbox::add(&mut transaction, &self.name, letter.event, &letter.hold, again).await?;
        }
        transaction.commit().await?;
        Ok(true)
    }

    async fn send(&self, letter: &Letter, view: &View) -> Result<(), Undelivered> {
        let link = format!("{}/holds/{}", self.console, view.id);
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT);
        let request = request.header(CONTENT_TYPE, "application/json");
        let request = match &self.style {
            Style::Webhook(key) => webhook::signed(request, key, letter, view, &link),
            Style::Slack => request.body(slack::message(letter.event, view, &link).to_string()),
        };
        match request.send().await.map_err(reqwest::Error::without_url)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Undelivered::Refused(status)),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Undelivered {
    #[error(transparent)]
    Unreachable(#[from] reqwest::Error),
    #[error("it answered {0}")]
    Refused(http::StatusCode),
}
