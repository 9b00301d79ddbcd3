//! The people who approve, audit and administer. Every change commits with its record.

mod credentials;
mod password;
mod sign_in;

use std::collections::BTreeSet;

use aws_lc_rs::hmac;
use miette::Diagnostic;

use crate::approval::Voter;
use crate::audit::{Batch, Log};
use crate::base::text;
use crate::keys::CONSOLE_PASSES;
use crate::keys::State;
use crate::model::{Entry, Person, Role};
use crate::store::{self, people};
pub use password::MIN_PASSWORD_LENGTH;
pub use sign_in::{Invitation, SsoIdentity};

/// What an admin sets on an account. `None` leaves a part as it is.
#[derive(Default)]
pub struct Change {
    pub roles: Option<BTreeSet<Role>>,
    pub groups: Option<BTreeSet<String>>,
    pub aliases: Option<BTreeSet<String>>,
    pub disabled: Option<bool>,
}

#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum AccountError {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no account with this name")]
    #[diagnostic(help("`tollhouse users list` shows them all."))]
    NoSuchAccount,
    #[error("the name or the password is wrong")]
    WrongPassword,
    #[error("this link has been used or has expired")]
    DeadLink,
    #[error(transparent)]
    Store(#[from] store::Error),
}

type Result<T> = std::result::Result<T, AccountError>;

pub struct People {
    state: State,
    log: Log,
    credential_key: hmac::Key,
}

impl Change {
    /// The names in a list with commas between.
    pub fn names(list: &str) -> BTreeSet<String> {
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
    }
}

impl People {
    pub fn new(state: &State, log: &Log) -> Self {
        Self {
            state: state.clone(),
            log: log.clone(),
            credential_key: state.keys.root().mac(CONSOLE_PASSES),
        }
    }

    pub async fn all(&self) -> store::Result<Vec<Person>> {
        people::all(&mut *self.state.store.connection().await?).await
    }

    pub async fn named(&self, name: &str) -> Result<Person> {
        find(&mut *self.state.store.connection().await?, name).await
    }

    /// Makes a local account, and returns the secret of the link that sets its password.
    pub async fn add(&self, name: &str, change: Change, by: &str) -> Result<String> {
        let mut person = Person { name: account_name(name)?, ..Person::default() };
        person.apply(change)?;
        let mut batch = self.begin().await?;
        if people::named(batch.connection(), &person.name).await?.is_some() {
            return Err(invalid(format!("there is already an account named {}", person.name)));
        }
        people::save(batch.connection(), &person).await?;
        batch.push(person.entry("add_account", by));
        let link = self.link_for(&mut batch, Some(&person.name)).await?;
        batch.commit().await?;
        Ok(link)
    }

    pub async fn change(&self, name: &str, change: Change, by: &str) -> Result<Person> {
        let mut batch = self.begin().await?;
        let mut person = find(batch.connection(), name).await?;
        if person.subject.is_some() && (change.roles.is_some() || change.groups.is_some()) {
            return Err(invalid("this account's roles and groups come from single sign-on"));
        }
        person.apply(change)?;
        if person.name == by && (person.disabled || !person.has(Role::Admin)) {
            return Err(invalid("you cannot disable yourself or drop your own admin role"));
        }
        people::save(batch.connection(), &person).await?;
        if person.disabled {
            people::remove_credentials(batch.connection(), &person.name, None).await?;
        }
        batch.push(person.entry("change_account", by));
        batch.commit().await?;
        Ok(person)
    }

    /// A batch in which no other replica changes an account.
    async fn begin(&self) -> store::Result<Batch> {
        let mut batch = self.log.begin().await?;
        // No actor's id has a line feed in it.
        store::holds::lock(batch.connection(), self.state.store.dialect(), "\npeople").await?;
        Ok(batch)
    }
}

async fn find(db: &mut store::Connection, name: &str) -> Result<Person> {
    let name = account_name(name).map_err(|_| AccountError::NoSuchAccount)?;
    people::named(db, &name).await?.ok_or(AccountError::NoSuchAccount)
}

fn invalid(why: impl Into<String>) -> AccountError {
    AccountError::Invalid(why.into())
}

/// Names are ASCII, so that no two look alike in a list of votes.
fn account_name(input: &str) -> Result<String> {
    let name = input.trim().to_ascii_lowercase();
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-+@'|".contains(&byte);
    if name.len() > 254
        || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name.bytes().all(allowed)
    {
        return Err(invalid(
            "a name starts with a letter or a digit, and has up to 254 of those and . _ - + @ ' |",
        ));
    }
    if name == Voter::host().name {
        return Err(invalid("the name host stands for the gateway's own terminal"));
    }
    Ok(name)
}

fn check_label(what: &str, label: &str) -> Result<()> {
    if label.trim().is_empty() || label.len() > 256 || label.chars().any(text::is_hidden) {
        return Err(invalid(format!("{what} has 1 to 256 bytes, and no invisible character")));
    }
    Ok(())
}

impl Person {
    /// The record of a change, which says what the account may do from then on.
    fn entry(&self, action: &str, by: &str) -> Entry {
        let Self { name, roles, groups, aliases, disabled, .. } = self;
        let powers = serde_json::json!({
            "roles": roles, "groups": groups, "aliases": aliases, "disabled": disabled,
        });
        Entry::admin(action, Some(by), Some(&format!("{name} {powers}")))
    }

    fn apply(&mut self, change: Change) -> Result<()> {
        let Change { roles, groups, aliases, disabled } = change;
        for label in groups.iter().chain(&aliases).flatten() {
            check_label("a group or an alias", label)?;
        }
        self.roles = roles.unwrap_or_else(|| self.roles.clone());
        self.groups = groups.unwrap_or_else(|| self.groups.clone());
        self.aliases = aliases.unwrap_or_else(|| self.aliases.clone());
        self.disabled = disabled.unwrap_or(self.disabled);
        Ok(())
    }
}
