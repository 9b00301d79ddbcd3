//! Sessions, API tokens and one-time links. The store keeps only a keyed hash of each.

use std::time::Duration;

use aws_lc_rs::hmac;

use super::{People, Result, check_label, find, invalid};
use crate::audit::Batch;
use crate::base::random::random_id;
use crate::model::{Entry, PassKind, Person, Token};
use crate::store::{self, people};

const LINK_LASTS: Duration = Duration::from_hours(72);
const TOKEN_LASTS: Duration = Duration::from_hours(90 * 24);
/// Only a sign-in shows that the provider still vouches for someone.
const VOUCHED_TOKEN_LASTS: Duration = Duration::from_hours(7 * 24);

impl People {
    /// Whose live pass this is.
    pub async fn holder(&self, kind: PassKind, secret: &str) -> store::Result<Option<Person>> {
        people::holder(&mut *self.state.store.connection().await?, kind, &self.hash(secret)).await
    }

    /// The secret of a link that makes the first account, while there is none.
    pub async fn first_link(&self) -> store::Result<Option<String>> {
        let mut transaction = self.state.store.begin().await?;
        if people::any(&mut transaction).await? {
            return Ok(None);
        }
        let (_, link) = self.issue(&mut transaction, PassKind::Link, None, "", LINK_LASTS).await?;
        transaction.commit().await?;
        Ok(Some(link))
    }

    /// The secret of a link that sets a new password. Earlier links stop working.
    pub async fn new_link(&self, name: &str, by: &str) -> Result<String> {
        let mut batch = self.begin().await?;
        let person = enabled(find(batch.connection(), name).await?)?;
        if person.subject.is_some() {
            return Err(invalid("this account signs in through single sign-on"));
        }
        people::remove_passes(batch.connection(), &person.name, Some(PassKind::Link)).await?;
        let link = self.link_for(&mut batch, Some(&person.name)).await?;
        batch.push(Entry::admin("issue_link", Some(by), Some(&person.name)));
        batch.commit().await?;
        Ok(link)
    }

    pub async fn new_token(&self, name: &str, label: &str, by: &str) -> Result<String> {
        check_label("a token's label", label)?;
        let mut batch = self.begin().await?;
        let Person { name, subject, .. } = enabled(find(batch.connection(), name).await?)?;
        let lasts = if subject.is_some() { VOUCHED_TOKEN_LASTS } else { TOKEN_LASTS };
        let (id, token) =
            self.issue(batch.connection(), PassKind::Token, Some(&name), label, lasts).await?;
        batch.push(Entry::admin("issue_token", Some(by), Some(&format!("{name} {id}"))));
        batch.commit().await?;
        Ok(token)
    }

    pub async fn tokens(&self, name: &str) -> store::Result<Vec<Token>> {
        people::tokens(&mut *self.state.store.connection().await?, name).await
    }

    pub async fn revoke_token(&self, name: &str, id: &str) -> Result<()> {
        check_label("a token's id", id)?;
        self.withdraw(name, id, Entry::admin("revoke_token", Some(name), Some(id))).await
    }

    pub async fn sign_out(&self, name: &str, session: &str) -> Result<()> {
        self.withdraw(name, &self.hash(session), Entry::admin("sign_out", Some(name), None)).await
    }

    async fn withdraw(&self, name: &str, key: &str, entry: Entry) -> Result<()> {
        let mut batch = self.begin().await?;
        if people::remove_pass(batch.connection(), name, key).await? {
            batch.push(entry);
            batch.commit().await?;
        }
        Ok(())
    }

    pub(super) async fn link_for(&self, batch: &mut Batch, name: Option<&str>) -> Result<String> {
        Ok(self.issue(batch.connection(), PassKind::Link, name, "", LINK_LASTS).await?.1)
    }

    /// Returns the new pass's id and its secret.
    pub(super) async fn issue(
        &self,
        db: &mut store::Connection,
        kind: PassKind,
        person: Option<&str>,
        label: &str,
        lasts: Duration,
    ) -> store::Result<(String, String)> {
        let prefix = if kind == PassKind::Token { "thp_" } else { "" };
        let (id, secret) = (random_id::<12>(), format!("{prefix}{}", random_id::<32>()));
        let pass =
            people::NewPass { hash: &self.hash(&secret), id: &id, kind, person, label, lasts };
        people::add_pass(db, pass).await?;
        Ok((id, secret))
    }

    pub(super) fn hash(&self, secret: &str) -> String {
        hex::encode(hmac::sign(&self.pass_key, secret.as_bytes()))
    }
}

pub(super) fn enabled(person: Person) -> Result<Person> {
    if person.disabled { Err(invalid("this account is disabled")) } else { Ok(person) }
}
