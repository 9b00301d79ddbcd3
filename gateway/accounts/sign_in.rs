//! The ways in: a password, a one-time link, or the word of an identity provider.
//!
//! Each returns the secret of a session that lasts for `lasts`.

use std::collections::BTreeSet;
use std::time::Duration;

use super::passes::enabled;
use super::{AccountError, People, Result, account_name, find, invalid, password};
use crate::approval::Voter;
use crate::audit::Batch;
use crate::model::{Entry, PassKind, Person, Role};
use crate::store::{self, people};

/// What a one-time link is good for.
pub enum Invited {
    FirstAccount,
    Person(Box<Person>),
}

/// What an identity provider says about someone.
pub struct Vouched {
    pub subject: String,
    pub name: String,
    pub roles: BTreeSet<Role>,
    pub groups: BTreeSet<String>,
    pub aliases: BTreeSet<String>,
}

impl People {
    pub async fn sign_in(&self, name: &str, typed: &str, lasts: Duration) -> Result<String> {
        let known = match self.named(name).await {
            Err(AccountError::NoSuchAccount) => None,
            found => Some(found?),
        };
        let hash = known.as_ref().filter(|p| !p.disabled).and_then(|p| p.password.as_deref());
        if !password::matches(typed, hash).await {
            // An unknown name is left out, since it is often a password in the wrong box.
            let name = known.as_ref().map(|person| person.name.as_str());
            self.log.append(Entry::admin("sign_in_failed", None, name)).await?;
            return Err(AccountError::WrongPassword);
        }
        let mut batch = self.begin().await?;
        let person = enabled(find(batch.connection(), name).await?)?;
        if person.password.as_deref() != hash {
            return Err(AccountError::WrongPassword);
        }
        self.admit(batch, person, "password", lasts).await
    }

    pub async fn invited(&self, link: &str) -> Result<Invited> {
        self.invitation(&mut *self.state.store.connection().await?, link).await
    }

    /// Spends a link. Only the first account takes `name`, and only it may put off its password.
    pub async fn accept(
        &self,
        link: &str,
        name: &str,
        new: &str,
        lasts: Duration,
    ) -> Result<String> {
        let password = match self.invited(link).await? {
            Invited::FirstAccount if new.is_empty() => None,
            _ => Some(password::hash(new).await?),
        };
        let mut batch = self.begin().await?;
        let person = match self.invitation(batch.connection(), link).await? {
            Invited::FirstAccount => {
                let (roles, groups) =
                    (Role::ALL.into(), Voter::host().groups.into_iter().collect());
                let first =
                    Person { name: account_name(name)?, roles, groups, ..Person::default() };
                batch.push(first.entry("add_account", &first.name));
                first
            }
            Invited::Person(person) => {
                people::remove_passes(batch.connection(), &person.name, None).await?;
                batch.push(Entry::admin("set_password", Some(&person.name), Some(&person.name)));
                *person
            }
        };
        self.admit(batch, Person { password, ..person }, "link", lasts).await
    }

    /// Changes one's own password, and ends every other session.
    pub async fn set_password(
        &self,
        person: &Person,
        old: &str,
        new: &str,
        lasts: Duration,
    ) -> Result<String> {
        if person.subject.is_some() {
            return Err(invalid("this account signs in through single sign-on"));
        }
        if person.password.is_some() && !password::matches(old, person.password.as_deref()).await {
            return Err(invalid("the current password is wrong"));
        }
        let password = Some(password::hash(new).await?);
        let mut batch = self.begin().await?;
        let person = enabled(find(batch.connection(), &person.name).await?)?;
        people::remove_passes(batch.connection(), &person.name, Some(PassKind::Session)).await?;
        batch.push(Entry::admin("set_password", Some(&person.name), Some(&person.name)));
        self.admit(batch, Person { password, ..person }, "password", lasts).await
    }

    /// Makes the account on first sight, and gives it the roles and groups that it has today.
    pub async fn sign_in_vouched(&self, vouched: Vouched, lasts: Duration) -> Result<String> {
        let Vouched { subject, name, roles, groups, aliases } = vouched;
        let mut batch = self.begin().await?;
        let known = people::with_subject(batch.connection(), &subject).await?;
        let is_new = known.is_none();
        let mut person = match known {
            Some(person) => enabled(person)?,
            None => {
                Person { name: account_name(&name)?, subject: Some(subject), ..Person::default() }
            }
        };
        if is_new && people::named(batch.connection(), &person.name).await?.is_some() {
            return Err(invalid(format!("another account already has the name {}", person.name)));
        }
        let changed = person.roles != roles || person.groups != groups;
        (person.roles, person.groups) = (roles, groups);
        person.aliases.extend(aliases);
        if person.roles.is_empty() {
            if !is_new {
                people::save(batch.connection(), &person).await?;
                people::remove_passes(batch.connection(), &person.name, None).await?;
                batch.push(person.entry("change_account", "single sign-on"));
                batch.commit().await?;
            }
            return Err(invalid("none of your groups gives you a role here (console.sso.roles)"));
        }
        if changed {
            let action = if is_new { "add_account" } else { "change_account" };
            batch.push(person.entry(action, "single sign-on"));
        }
        self.admit(batch, person, "single sign-on", lasts).await
    }

    async fn invitation(&self, db: &mut store::Connection, link: &str) -> Result<Invited> {
        let hash = self.hash(link);
        match people::holder(db, PassKind::Link, &hash).await? {
            Some(person) => Ok(Invited::Person(person.into())),
            None if people::is_first_link(db, &hash).await? => Ok(Invited::FirstAccount),
            None => Err(AccountError::DeadLink),
        }
    }

    async fn admit(
        &self,
        mut batch: Batch,
        mut person: Person,
        how: &str,
        lasts: Duration,
    ) -> Result<String> {
        person.signed_in = Some(crate::model::now());
        people::save(batch.connection(), &person).await?;
        let name = Some(person.name.as_str());
        let (_, session) =
            self.issue(batch.connection(), PassKind::Session, name, "", lasts).await?;
        batch.push(Entry::admin("sign_in", name, Some(how)));
        batch.commit().await?;
        Ok(session)
    }
}
