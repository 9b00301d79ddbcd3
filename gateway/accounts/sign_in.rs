//! Signing in with a password, a one-time link, or single sign-on.
//!
//! Each returns the secret of a session that expires after `lifetime`.

use std::collections::BTreeSet;
use std::time::Duration;

use super::credentials::enabled;
use super::{AccountError, People, Result, account_name, find, in_ascii, invalid, password};
use crate::approval::Voter;
use crate::audit::Batch;
use crate::model::{CredentialKind, Entry, Person, Role};
use crate::store::{self, people};

/// What a one-time link is good for.
pub enum Invitation {
    FirstAccount,
    Person(Box<Person>),
}

/// What an identity provider says about someone.
pub struct SsoIdentity {
    pub subject: String,
    pub name: String,
    pub roles: BTreeSet<Role>,
    pub groups: BTreeSet<String>,
    pub aliases: BTreeSet<String>,
    /// What they are told if they have no role.
    pub without_role: String,
}

impl People {
    pub async fn sign_in(&self, name: &str, input: &str, lifetime: Duration) -> Result<String> {
        let known = match self.named(name).await {
            Err(AccountError::NoSuchAccount) => None,
            found => Some(found?),
        };
        let hash = known.as_ref().filter(|p| !p.disabled).and_then(|p| p.password.as_deref());
        if !password::matches(input, hash).await {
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
        self.start_session(batch, person, "password", lifetime).await
    }

    pub async fn invitation(&self, link: &str) -> Result<Invitation> {
        self.find_invitation(&mut *self.state.store.connection().await?, link).await
    }

    /// Uses up a link. Only the first account takes `name`, and only it may go without a password.
    pub async fn accept(
        &self,
        link: &str,
        name: &str,
        new: &str,
        lifetime: Duration,
    ) -> Result<String> {
        let password = match self.invitation(link).await? {
            Invitation::FirstAccount if new.is_empty() => None,
            _ => Some(password::hash(new).await?),
        };
        let mut batch = self.begin().await?;
        let person = match self.find_invitation(batch.connection(), link).await? {
            Invitation::FirstAccount => {
                let roles = Role::ALL.into();
                let groups = Voter::host().groups.into_iter().collect();
                let first =
                    Person { name: account_name(name)?, roles, groups, ..Person::default() };
                if people::named(batch.connection(), &first.name).await?.is_some() {
                    return Err(invalid(format!(
                        "there is already an account named {}",
                        first.name
                    )));
                }
                batch.push(first.entry("add_account", &first.name));
                first
            }
            Invitation::Person(person) => {
                people::remove_credentials(batch.connection(), &person.name, None).await?;
                batch.push(Entry::admin("set_password", Some(&person.name), Some(&person.name)));
                *person
            }
        };
        self.start_session(batch, Person { password, ..person }, "link", lifetime).await
    }

    /// Changes one's own password, and ends every other session and any unused link.
    pub async fn set_password(
        &self,
        person: &Person,
        old: &str,
        new: &str,
        lifetime: Duration,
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
        for kind in [CredentialKind::Session, CredentialKind::Link] {
            people::remove_credentials(batch.connection(), &person.name, Some(kind)).await?;
        }
        batch.push(Entry::admin("set_password", Some(&person.name), Some(&person.name)));
        self.start_session(batch, Person { password, ..person }, "password", lifetime).await
    }

    /// Makes the account on first sight, and gives it the roles and groups that it has today.
    pub async fn sign_in_sso(&self, identity: SsoIdentity, lifetime: Duration) -> Result<String> {
        let SsoIdentity { subject, name, roles, groups, aliases, without_role } = identity;
        let mut batch = self.begin().await?;
        let known = people::with_subject(batch.connection(), &subject).await?;
        let is_new = known.is_none();
        let mut person = match known {
            Some(person) => enabled(person)?,
            None => Person {
                name: account_name(&in_ascii(&name))?,
                subject: Some(subject),
                ..Person::default()
            },
        };
        if is_new && people::named(batch.connection(), &person.name).await?.is_some() {
            return Err(invalid(format!("another account already has the name {}", person.name)));
        }
        let changed = person.roles != roles || person.groups != groups;
        person.roles = roles;
        person.groups = groups;
        person.aliases.extend(aliases);
        if person.roles.is_empty() {
            if !is_new {
                people::save(batch.connection(), &person).await?;
                people::remove_credentials(batch.connection(), &person.name, None).await?;
                batch.push(person.entry("change_account", "single sign-on"));
                batch.commit().await?;
            }
            return Err(invalid(without_role));
        }
        if changed {
            let action = if is_new { "add_account" } else { "change_account" };
            batch.push(person.entry(action, "single sign-on"));
        }
        self.start_session(batch, person, "single sign-on", lifetime).await
    }

    async fn find_invitation(&self, db: &mut store::Connection, link: &str) -> Result<Invitation> {
        let hash = self.hash(link);
        match people::owner_of(db, CredentialKind::Link, &hash).await? {
            Some(person) => Ok(Invitation::Person(person.into())),
            None if people::is_first_link(db, &hash).await? => Ok(Invitation::FirstAccount),
            None => Err(AccountError::DeadLink),
        }
    }

    async fn start_session(
        &self,
        mut batch: Batch,
        mut person: Person,
        how: &str,
        lifetime: Duration,
    ) -> Result<String> {
        person.signed_in = Some(crate::model::now());
        people::save(batch.connection(), &person).await?;
        let name = Some(person.name.as_str());
        let (_, session) =
            self.issue(batch.connection(), CredentialKind::Session, name, "", lifetime).await?;
        batch.push(Entry::admin("sign_in", name, Some(how)));
        batch.commit().await?;
        Ok(session)
    }
}
