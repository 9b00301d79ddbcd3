//! Accounts, and the sessions, tokens and links that open them.

use std::time::Duration;

use jiff::Timestamp;
use sqlx::Row;
use sqlx::any::AnyRow;

use super::{Connection, Result, millis, time};
use crate::model::{CredentialKind, Person, Role, Token};

/// The label of a link that makes an admin. A store may have used ones without it.
pub const FIRST_LINK: &str = "first admin";

pub struct NewCredential<'a> {
    pub hash: &'a str,
    pub id: &'a str,
    pub kind: CredentialKind,
    pub person: Option<&'a str>,
    pub label: &'a str,
    pub lifetime: Duration,
}

fn person(row: AnyRow) -> Result<Person> {
    let text = |column| row.try_get::<String, _>(column);
    Ok(Person {
        name: text("name")?,
        password: row.try_get("password")?,
        subject: row.try_get("subject")?,
        roles: serde_json::from_str(&text("roles")?)?,
        groups: serde_json::from_str(&text("member_of")?)?,
        aliases: serde_json::from_str(&text("aliases")?)?,
        disabled: row.try_get::<i64, _>("disabled")? != 0,
        signed_in: row.try_get::<Option<i64>, _>("signed_in")?.map(time).transpose()?,
    })
}

pub async fn all(db: &mut Connection) -> Result<Vec<Person>> {
    let rows = sqlx::query("SELECT * FROM people ORDER BY name").fetch_all(db).await?;
    rows.into_iter().map(person).collect()
}

pub async fn has_admin(db: &mut Connection) -> Result<bool> {
    let query = sqlx::query(
        r#"SELECT name FROM people WHERE roles LIKE '%"admin"%' AND disabled = 0 LIMIT 1"#,
    );
    Ok(query.fetch_optional(db).await?.is_some())
}

pub async fn named(db: &mut Connection, name: &str) -> Result<Option<Person>> {
    let query = sqlx::query("SELECT * FROM people WHERE name = $1").bind(name);
    query.fetch_optional(db).await?.map(person).transpose()
}

pub async fn with_subject(db: &mut Connection, subject: &str) -> Result<Option<Person>> {
    let query = sqlx::query("SELECT * FROM people WHERE subject = $1").bind(subject);
    query.fetch_optional(db).await?.map(person).transpose()
}

pub async fn save(db: &mut Connection, person: &Person) -> Result<()> {
    // Links that make an admin must not come back to life when the last one goes.
    if person.has(Role::Admin) || has_admin(db).await? {
        sqlx::query("DELETE FROM passes WHERE person IS NULL").execute(&mut *db).await?;
    }
    sqlx::query(
        "INSERT INTO people (name, password, subject, roles, member_of, aliases, disabled, signed_in)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
         ON CONFLICT (name) DO UPDATE SET password = $2, roles = $4, member_of = $5, aliases = $6,
                                          disabled = $7, signed_in = $8",
    )
    .bind(&person.name)
    .bind(&person.password)
    .bind(&person.subject)
    .bind(serde_json::to_string(&person.roles)?)
    .bind(serde_json::to_string(&person.groups)?)
    .bind(serde_json::to_string(&person.aliases)?)
    .bind(i64::from(person.disabled))
    .bind(person.signed_in.map(Timestamp::as_millisecond))
    .execute(db)
    .await?;
    Ok(())
}

/// Adds a pass, and clears away those whose time is up.
pub async fn add_credential(db: &mut Connection, credential: NewCredential<'_>) -> Result<()> {
    let expired = sqlx::query("DELETE FROM passes WHERE expires <= (SELECT now FROM clock)");
    expired.execute(&mut *db).await?;
    sqlx::query(
        "INSERT INTO passes (hash, id, kind, person, label, expires)
         SELECT $1, $2, $3, $4, $5, now + $6 FROM clock",
    )
    .bind(credential.hash)
    .bind(credential.id)
    .bind(credential.kind.as_str())
    .bind(credential.person)
    .bind(credential.label)
    .bind(millis(credential.lifetime))
    .execute(db)
    .await?;
    Ok(())
}

/// Whose live pass this is, unless their account is disabled.
pub async fn owner_of(
    db: &mut Connection,
    kind: CredentialKind,
    hash: &str,
) -> Result<Option<Person>> {
    let query = sqlx::query(
        "SELECT people.* FROM passes JOIN people ON name = person
         WHERE hash = $1 AND kind = $2 AND disabled = 0 AND expires > (SELECT now FROM clock)",
    );
    query.bind(hash).bind(kind.as_str()).fetch_optional(db).await?.map(person).transpose()
}

/// Whether this link may make the first admin.
pub async fn is_first_link(db: &mut Connection, hash: &str) -> Result<bool> {
    let query = sqlx::query(
        "SELECT id FROM passes WHERE hash = $1 AND person IS NULL AND label = $2
           AND expires > (SELECT now FROM clock)",
    );
    Ok(query.bind(hash).bind(FIRST_LINK).fetch_optional(&mut *db).await?.is_some()
        && !has_admin(db).await?)
}

pub async fn tokens(db: &mut Connection, person: &str) -> Result<Vec<Token>> {
    let query = sqlx::query_as(
        "SELECT id, label, expires FROM passes
         WHERE person = $1 AND kind = 'token' AND expires > (SELECT now FROM clock)
         ORDER BY expires",
    );
    let rows: Vec<(String, String, i64)> = query.bind(person).fetch_all(db).await?;
    rows.into_iter().map(|(id, label, end)| Ok(Token { id, label, expires: time(end)? })).collect()
}

/// Removes one of a person's passes by its id or its hash. Returns whether it was there.
pub async fn remove_credential(db: &mut Connection, person: &str, key: &str) -> Result<bool> {
    let query = sqlx::query("DELETE FROM passes WHERE person = $1 AND (id = $2 OR hash = $2)");
    Ok(query.bind(person).bind(key).execute(db).await?.rows_affected() > 0)
}

/// Removes a person's passes of one kind, or of all.
pub async fn remove_credentials(
    db: &mut Connection,
    person: &str,
    kind: Option<CredentialKind>,
) -> Result<()> {
    let query = sqlx::query("DELETE FROM passes WHERE person = $1 AND kind = coalesce($2, kind)");
    query.bind(person).bind(kind.map(CredentialKind::as_str)).execute(db).await?;
    Ok(())
}
