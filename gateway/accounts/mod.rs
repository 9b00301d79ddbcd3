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
    /// The account's [`Person::version`] when the admin looked at it.
    pub seen: Option<String>,
}

#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum AccountError {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no account with this name")]
    #[diagnostic(help("`tollhouse users list` shows them all."))]
    NoSuchAccount,
    #[error("someone has changed this account since the form was opened, so nothing was saved")]
    Conflict,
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
    /// The names in a list with commas between. One that has a comma stands in double quotes.
    pub fn names(list: &str) -> BTreeSet<String> {
        let name = text::pattern(r#"\s*"((?:[^"]|"")*)"\s*(?:,|$)|[^,]+"#);
        let unquoted = |found: regex::Captures| match found.get(1) {
            Some(quoted) => quoted.as_str().replace("\"\"", "\""),
            None => found.get_match().as_str().trim().to_owned(),
        };
        name.captures_iter(list).map(unquoted).filter(|name| !name.is_empty()).collect()
    }

    /// The list that [`Self::names`] reads back as these.
    pub fn list(names: &BTreeSet<String>) -> String {
        let quoted = |name: &String| match name.contains([',', '"']) || name.trim() != name {
            true => format!("\"{}\"", name.replace('"', "\"\"")),
            false => name.clone(),
        };
        Vec::from_iter(names.iter().map(quoted)).join(", ")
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
        person.apply(Change { roles: change.roles.clone().or(Some([].into())), ..change })?;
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
        if change.seen.as_ref().is_some_and(|seen| *seen != person.version()) {
            return Err(AccountError::Conflict);
        }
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

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-+@'|#".contains(c)
}

/// A provider's name for someone, with any other character as its code point: `jos~e9~`.
fn in_ascii(name: &str) -> String {
    let spelt = |c: char| if is_plain(c) { c.into() } else { format!("~{:x}~", u32::from(c)) };
    name.trim().chars().map(spelt).collect()
}

/// Names are ASCII, so that no two look alike in a list of votes.
fn account_name(input: &str) -> Result<String> {
    let name = input.trim().to_ascii_lowercase();
    if name.len() > 254
        || !name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '~')
        || !name.chars().all(|c| is_plain(c) || c == '~')
    {
        return Err(invalid(
            "a name starts with a letter or a digit, and has up to 254 of those and . _ - + @ ' | # ~",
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
    fn powers(&self) -> serde_json::Value {
        let Self { roles, groups, aliases, disabled, .. } = self;
        serde_json::json!({
            "roles": roles, "groups": groups, "aliases": aliases, "disabled": disabled,
        })
    }

    /// It changes whenever what the account may do does.
    pub fn version(&self) -> String {
        blake3::hash(self.powers().to_string().as_bytes()).to_string()
    }

    /// The record of a change, which says what the account may do from then on.
    fn entry(&self, action: &str, by: &str) -> Entry {
        Entry::admin(action, Some(by), Some(&format!("{} {}", self.name, self.powers())))
    }

    fn apply(&mut self, change: Change) -> Result<()> {
        let Change { roles, groups, aliases, disabled, .. } = change;
        if roles.as_ref().is_some_and(BTreeSet::is_empty) {
            return Err(invalid("an account needs a role; to shut someone out, disable it"));
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_names_reads_back_as_it_was() {
        let names = ["Doe, Jane", "plain", "say \"a\", twice", " padded "].map(String::from).into();
        assert_eq!(Change::names(&Change::list(&names)), names);
        assert_eq!(Change::names(" a, b ,,\"c"), ["a", "b", "\"c"].map(String::from).into());
    }
}
