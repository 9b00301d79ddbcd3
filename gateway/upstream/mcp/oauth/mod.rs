//! OAuth toward a remote MCP server: whose sign-in a call uses, and its token just now.
//!
//! `discovery` finds the authorization server, `consent` has a person sign in, `renewal` gets each
//! next token, and `storage` keeps them.

mod config;
mod consent;
mod discovery;
mod renewal;
mod storage;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderValue};
use jiff::Timestamp;
use miette::{Report, Result};
use rmcp::transport::auth::WWWAuthenticateParams;
use url::Url;

use super::{Runtime, unreachable};
use crate::base::text;
use crate::identity::Actor;
use crate::model::{Code, Refusal};
use crate::pipeline::Authority;
use crate::store::connections::{self, Key, Row};
pub use config::{Account, OAuthConfig};
pub use consent::{Callback, Consent, Status};
pub use storage::Storage;
use storage::{Tokens, scope_list, scopes};

/// How often a call looks whether another has renewed the token.
const POLL: Duration = Duration::from_millis(25);
/// The scopes that a server asks for are kept, so they are bounded.
const LONGEST_SCOPES: usize = 2048;

pub struct OAuth {
    pub server: String,
    url: Url,
    /// The server's fixed headers.
    headers: HeaderMap,
    config: OAuthConfig,
    is_configured: bool,
    /// A server with no `oauth` section has answered 401, and there was a sign-in for it.
    is_challenged: AtomicBool,
    runtime: Arc<Runtime>,
}

pub struct Token {
    pub header: HeaderValue,
    /// When its sign-in was made.
    pub since: Timestamp,
    version: i64,
    scopes: BTreeSet<String>,
}

impl OAuth {
    pub fn new(
        runtime: &Arc<Runtime>,
        server: &str,
        url: &Url,
        headers: &HeaderMap,
        config: Option<&OAuthConfig>,
    ) -> Self {
        Self {
            server: server.into(),
            url: url.clone(),
            headers: headers.clone(),
            config: config.cloned().unwrap_or_default(),
            is_configured: config.is_some(),
            is_challenged: false.into(),
            runtime: runtime.clone(),
        }
    }

    pub fn is_personal(&self) -> bool {
        self.config.account == Account::Person
    }

    /// Whether requests take a token before the server has asked for one.
    pub fn is_in_use(&self) -> bool {
        self.is_configured || self.is_challenged.load(Ordering::Relaxed)
    }

    fn storage(&self) -> &Storage {
        &self.runtime.storage
    }

    fn key<'a>(&'a self, person: &'a str) -> Key<'a> {
        Key { server: &self.server, person }
    }

    /// Whose sign-in a call uses. It is empty for the gateway's, which the operator's commands use.
    fn whose<'a>(&self, actor: Option<&'a Actor>) -> Result<&'a str, Refusal> {
        let Some(actor) = actor.filter(|_| self.is_personal()) else { return Ok("") };
        actor.known_person().ok_or_else(|| {
            let why = match actor.person {
                Some(_) => "its issuer is not trusted to name people (`names_people`)",
                None => "its token names no person",
            };
            not_connected(format!(
                "{} is used with each person's own account, and {why}.",
                self.server
            ))
        })
    }

    /// It names no link. An agent could send a person to a page of its own in that link's place.
    fn sign_in_again(&self, person: &str, why: &str) -> Refusal {
        let server = &self.server;
        not_connected(match person {
            "" => format!("{why} The operator can sign in with `tollhouse tools login {server}`."),
            _ => format!("{why} They can connect it under Connections in the Tollhouse console."),
        })
    }

    /// One that was made for another URL counts as none.
    async fn read(&self, person: &str) -> Result<Option<(Row, Option<Tokens>)>> {
        let (storage, key) = (self.storage(), self.key(person));
        if !storage.exists() {
            return Ok(None);
        }
        let store = storage.store().await?;
        let read = async { connections::get(&mut *store.connection().await?, key).await };
        let row =
            crate::store::within(self.runtime.upstreams.network.limits.commit.0, read).await?;
        let Some(mut row) = row.filter(|row| row.url == self.url.as_str()) else { return Ok(None) };
        let tokens = match row.tokens.take() {
            Some(sealed) => Some(storage.open(key, &row.url, sealed).await?),
            None => None,
        };
        Ok(Some((row, tokens)))
    }

    /// The sign-in that serves this caller.
    async fn connection(&self, actor: Option<&Actor>) -> Result<(Row, Option<Tokens>), Refusal> {
        let (server, person) = (&self.server, self.whose(actor)?);
        let mut found = self.read(person).await.map_err(unavailable)?;
        if found.is_none() && !self.config.needs_person() {
            let store = self.storage().store().await.map_err(unavailable)?;
            connections::prepare(store, self.key(person), self.url.as_str()).await?;
            found = self.read(person).await.map_err(unavailable)?;
        }
        let why = match (found, actor.filter(|_| !person.is_empty())) {
            (None, None) => {
                self.is_challenged.store(false, Ordering::Relaxed);
                format!(
                    "{server} wants a sign-in or a [[credential]], and the gateway has none for it."
                )
            }
            (None, Some(_)) => format!("{person:?} has not connected an account at {server}."),
            (Some((row, _)), Some(_)) if row.is_disabled => {
                return Err(not_connected(format!("The account of {person:?} is disabled.")));
            }
            (Some((row, _)), Some(actor)) if !row.agents.contains(&actor.agent) => {
                format!(
                    "{person:?} has not let the agent {:?} use their account at {server}.",
                    actor.agent
                )
            }
            (Some((_, None)), _) if self.config.needs_person() => {
                format!("{server} has ended the sign-in.")
            }
            (Some(found), _) => return Ok(found),
        };
        Err(self.sign_in_again(person, &why))
    }

    /// So that nobody is asked to approve a call that could not be sent.
    pub async fn check_connected(&self, actor: &Actor) -> Result<(), Refusal> {
        self.connection(Some(actor)).await.map(drop)
    }

    /// A token for the call, other than one that the server has just `rejected`.
    ///
    /// The store is read each time, so that a sign-out counts at once on every replica.
    pub async fn token(
        self: &Arc<Self>,
        authority: Authority<'_>,
        rejected: Option<&Token>,
    ) -> Result<Token, Refusal> {
        let person = self.whose(authority.actor())?;
        let deadline = Instant::now() + renewal::LEASE * 2;
        let mut first_seen = rejected.map(|token| token.version);
        while Instant::now() < deadline {
            let (row, tokens) = self.connection(authority.actor()).await?;
            let is_renewed = *first_seen.get_or_insert(row.version) != row.version;
            let can_renew = !self.config.needs_person()
                || tokens.as_ref().is_some_and(|it| it.refresh.is_some());
            // While another renews a token that still works, or after it failed to, calls go on with it.
            let serves = |tokens: &&Tokens| {
                let must_do = (row.is_busy || !can_renew) && !tokens.has_expired();
                is_renewed || rejected.is_none() && (!tokens.is_due() || must_do)
            };
            if let Some(tokens) = tokens.as_ref().filter(serves) {
                self.is_challenged.store(true, Ordering::Relaxed);
                let header = self.header(person, tokens).map_err(unavailable)?;
                return Ok(Token {
                    header,
                    since: row.created,
                    version: row.version,
                    scopes: tokens.scopes.clone(),
                });
            }
            match &row.failure {
                _ if !can_renew => {
                    return Err(self.sign_in_again(
                        person,
                        &format!("The sign-in to {} has expired.", self.server),
                    ));
                }
                Some(why) if row.is_busy => {
                    let why =
                        if authority.actor().is_none() { why } else { "its own output says why" };
                    return Err(unreachable(format!(
                        "The gateway cannot get a token for {}: {why}",
                        self.server
                    )));
                }
                None if row.is_busy => tokio::time::sleep(POLL).await,
                _ => {
                    self.renew(authority.into(), person, &row, tokens).await.map_err(unavailable)?
                }
            }
        }
        Err(unreachable(format!("The gateway got no token for {} in time.", self.server)))
    }

    /// The tokens are masked from now on.
    fn header(&self, person: &str, tokens: &Tokens) -> Result<HeaderValue> {
        let name = storage::context(self.key(person), self.url.as_str());
        let others = tokens.refresh.iter().cloned().chain(tokens.provider.client.secrets());
        self.runtime.upstreams.secrets.bearer(&name, &tokens.access, others).map_err(Report::msg)
    }

    /// For a server that takes not even a new token.
    pub fn rejected(&self, authority: Authority) -> Refusal {
        let why = format!("{} does not accept the sign-in.", self.server);
        self.whose(authority.actor())
            .map_or_else(|refusal| refusal, |it| self.sign_in_again(it, &why))
    }

    /// For a 403. If the server wants more scopes, the next sign-in asks for them too.
    pub async fn step_up(
        &self,
        authority: Authority<'_>,
        token: &Token,
        challenge: Option<&str>,
    ) -> Option<Refusal> {
        let challenge = WWWAuthenticateParams::parse(challenge?, &self.url);
        challenge.is_insufficient_scope().then_some(())?;
        let person = self.whose(authority.actor()).ok()?;
        let lacking = &scopes(challenge.scope.as_deref().unwrap_or_default()) - &token.scopes;
        let server = &self.server;
        if lacking.is_empty() {
            let why = "and names none that the sign-in lacks, so signing in again would not help";
            return Some(not_connected(format!("{server} wants more rights for this, {why}.")));
        }
        let noted = async {
            let known = self.read(person).await?.map(|(row, _)| row.wanted).unwrap_or_default();
            let wanted = scope_list(&(&scopes(&known) | &lacking));
            if wanted != known && wanted.len() <= LONGEST_SCOPES {
                connections::set_wanted(self.storage().store().await?, self.key(person), &wanted)
                    .await?;
            }
            Ok(())
        };
        if let Err(error) = noted.await {
            return Some(unavailable(error));
        }
        // Scopes are the server's text, so only a person is shown them.
        Some(match self.config.needs_person() {
            true => self.sign_in_again(
                person,
                &format!("{server} wants more scopes for this than the sign-in has."),
            ),
            false => {
                tracing::warn!(
                    server,
                    "add {} to its `oauth.scopes`",
                    text::line(&scope_list(&lacking))
                );
                not_connected(format!(
                    "{server} wants scopes for this that its `oauth.scopes` lack."
                ))
            }
        })
    }
}

fn not_connected(reason: String) -> Refusal {
    Refusal::new(Code::NotConnected, reason)
}

/// The cause goes to the operator alone.
fn unavailable(error: Report) -> Refusal {
    tracing::error!("cannot use a sign-in to an MCP server: {}", text::line(&format!("{error:#}")));
    unreachable("The gateway cannot read its sign-in to the server.")
}
