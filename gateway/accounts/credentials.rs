//! Sessions, API tokens and one-time links. The store keeps only a keyed hash of each.

use std::time::Duration;

use aws_lc_rs::hmac;

use super::{People, Result, check_label, find, invalid};
use crate::audit::Batch;
use crate::base::random::random_id;
use crate::model::{CredentialKind, Entry, Person, Token};
use crate::store::{self, people};

const LINK_LIFETIME: Duration = Duration::from_hours(72);
const TOKEN_LIFETIME: Duration = Duration::from_hours(90 * 24);
/// Only a sign-in shows that the provider still knows someone.
const SSO_TOKEN_LIFETIME: Duration = Duration::from_hours(7 * 24);

impl People {
    /// The person whom an unexpired credential belongs to.
    pub async fn owner_of(
        &self,
        kind: CredentialKind,
        secret: &str,
    ) -> store::Result<Option<Person>> {
        people::owner_of(&mut *self.state.store.connection().await?, kind, &self.hash(secret)).await
    }

    /// The secret of a link that makes an admin, while there is none.
    pub async fn first_link(&self) -> store::Result<Option<String>> {
        let mut transaction = self.state.store.begin().await?;
        if people::has_admin(&mut transaction).await? {
            return Ok(None);
        }
        let (_, link) = self
            .issue(&mut transaction, CredentialKind::Link, None, people::FIRST_LINK, LINK_LIFETIME)
            .await?;
        transaction.commit().await?;
        Ok(Some(link))
    }

    /// What marks a browser in which this person has given their current password.
    pub async fn browser_mark(&self, name: &str) -> Option<String> {
        let Person { name, password, .. } = self.named(name).await.ok()?;
        Some(self.hash(&format!("browser of {name} {}", password?)))
    }

    /// The secret of a link that sets a new password. Earlier links stop working.
    pub async fn new_link(&self, name: &str, by: &str) -> Result<String> {
        let mut batch = self.begin().await?;
        let person = enabled(find(batch.connection(), name).await?)?;
        if person.subject.is_some() {
            return Err(invalid("this account signs in through single sign-on"));
        }
        people::remove_credentials(batch.connection(), &person.name, Some(CredentialKind::Link))
            .await?;
        let link = self.link_for(&mut batch, Some(&person.name)).await?;
        batch.push(Entry::admin("issue_link", Some(by), Some(&person.name)));
        batch.commit().await?;
        Ok(link)
    }

    pub async fn new_token(&self, name: &str, label: &str, by: &str) -> Result<String> {
        check_label("a token's label", label)?;
        let mut batch = self.begin().await?;
        let Person { name, subject, .. } = enabled(find(batch.connection(), name).await?)?;
        let lifetime = if subject.is_some() { SSO_TOKEN_LIFETIME } else { TOKEN_LIFETIME };
        let (id, token) = self
            .issue(batch.connection(), CredentialKind::Token, Some(&name), label, lifetime)
            .await?;
        batch.push(Entry::admin("issue_token", Some(by), Some(&format!("{name} {id}"))));
        batch.commit().await?;
        Ok(token)
    }

    pub async fn tokens(&self, name: &str) -> store::Result<Vec<Token>> {
        people::tokens(&mut *self.state.store.connection().await?, name).await
    }

    pub async fn revoke_token(&self, name: &str, id: &str) -> Result<()> {
        check_label("a token's id", id)?;
        self.revoke(name, id, Entry::admin("revoke_token", Some(name), Some(id))).await
    }

    pub async fn sign_out(&self, name: &str, session: &str) -> Result<()> {
        self.revoke(name, &self.hash(session), Entry::admin("sign_out", Some(name), None)).await
    }

    async fn revoke(&self, name: &str, key: &str, entry: Entry) -> Result<()> {
        let mut batch = self.begin().await?;
        if people::remove_credential(batch.connection(), name, key).await? {
            batch.push(entry);
            batch.commit().await?;
        }
        Ok(())
    }

    pub(super) async fn link_for(&self, batch: &mut Batch, name: Option<&str>) -> Result<String> {
        Ok(self.issue(batch.connection(), CredentialKind::Link, name, "", LINK_LIFETIME).await?.1)
    }

    /// Returns the new credential's id and its secret.
    pub(super) async fn issue(
        &self,
        db: &mut store::Connection,
        kind: CredentialKind,
        person: Option<&str>,
        label: &str,
        lifetime: Duration,
    ) -> store::Result<(String, String)> {
        let prefix = if kind == CredentialKind::Token { "thp_" } else { "" };
        let id = random_id::<12>();
        let secret = format!("{prefix}{}", random_id::<32>());
        let credential = people::NewCredential {
            hash: &self.hash(&secret),
            id: &id,
            kind,
            person,
            label,
            lifetime,
        };
        people::add_credential(db, credential).await?;
        Ok((id, secret))
    }

    pub(super) fn hash(&self, secret: &str) -> String {
        hex::encode(hmac::sign(&self.credential_key, secret.as_bytes()))
    }
}

pub(super) fn enabled(person: Person) -> Result<Person> {
    if person.disabled { Err(invalid("this account is disabled")) } else { Ok(person) }
}
