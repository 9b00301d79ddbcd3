//! Sign-ins to MCP servers, and those that people have begun.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::Row as _;
use sqlx::any::AnyRow;

use super::{Connection, Result, Store, millis, time};

/// Whose sign-in to which server. The gateway's own has an empty `person`.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub server: &'a str,
    pub person: &'a str,
}

pub struct Row {
    pub url: String,
    pub agents: BTreeSet<String>,
    pub tokens: Option<Vec<u8>>,
    pub version: i64,
    pub is_busy: bool,
    pub failure: Option<String>,
    pub wanted: String,
    pub created: Timestamp,
    /// Whether its person's account in the console is disabled.
    pub is_disabled: bool,
}

fn row(row: AnyRow) -> Result<Row> {
    Ok(Row {
        url: row.try_get("url")?,
        agents: serde_json::from_str(&row.try_get::<String, _>("agents")?)?,
        tokens: row.try_get("tokens")?,
        version: row.try_get("version")?,
        is_busy: row.try_get::<i64, _>("busy_until")? > row.try_get("now")?,
        failure: row.try_get("failure")?,
        wanted: row.try_get("wanted")?,
        created: time(row.try_get("created")?)?,
        is_disabled: row.try_get::<Option<i64>, _>("disabled")?.is_some_and(|flag| flag != 0),
    })
}

type Query<'q> = sqlx::query::Query<'q, sqlx::Any, sqlx::any::AnyArguments>;

impl Key<'_> {
    /// It is `$1` and `$2`.
    fn query<'q>(self, sql: &'static str) -> Query<'q> {
        sqlx::query(sql).bind(self.server.to_owned()).bind(self.person.to_owned())
    }
}

/// Says whether a row changed.
async fn commit(store: &Store, query: Query<'_>) -> Result<bool> {
    let mut db = store.begin().await?;
    let has_changed = query.execute(&mut *db).await?.rows_affected() > 0;
    db.commit().await?;
    Ok(has_changed)
}

pub async fn get(db: &mut Connection, key: Key<'_>) -> Result<Option<Row>> {
    let query = key.query(
        "SELECT connections.*, now, disabled FROM connections CROSS JOIN clock
         LEFT JOIN people ON name = person WHERE server = $1 AND person = $2",
    );
    query.fetch_optional(db).await?.map(row).transpose()
}

/// A new sign-in, in place of any other.
pub async fn put(
    db: &mut Connection,
    key: Key<'_>,
    url: &str,
    agents: &BTreeSet<String>,
    tokens: Vec<u8>,
) -> Result<()> {
    let query = key.query(
        "INSERT INTO connections (server, person, url, agents, tokens, version, created)
         SELECT $1, $2, $3, $4, $5, $6, now FROM clock WHERE true
         ON CONFLICT (server, person) DO UPDATE SET url = $3, agents = $4, tokens = $5, version = $6,
             busy_until = 0, failure = NULL, wanted = '', created = excluded.created",
    );
    let query = query.bind(url).bind(serde_json::to_string(agents)?).bind(tokens);
    query.bind(rand::random::<i64>()).execute(db).await?;
    Ok(())
}

/// A row with no tokens yet, for a grant that needs no person. One for the same URL stays.
pub async fn prepare(store: &Store, key: Key<'_>, url: &str) -> Result<()> {
    let query = key.query(
        "INSERT INTO connections (server, person, url, agents, version, created)
         SELECT $1, $2, $3, '[]', $4, now FROM clock WHERE true
         ON CONFLICT (server, person) DO UPDATE SET url = $3, tokens = NULL, version = $4
         WHERE connections.url <> $3",
    );
    commit(store, query.bind(url).bind(rand::random::<i64>())).await.map(drop)
}

pub async fn set_agents(
    db: &mut Connection,
    key: Key<'_>,
    agents: &BTreeSet<String>,
) -> Result<bool> {
    let query = key.query("UPDATE connections SET agents = $3 WHERE server = $1 AND person = $2");
    Ok(query.bind(serde_json::to_string(agents)?).execute(db).await?.rows_affected() > 0)
}

pub async fn set_wanted(store: &Store, key: Key<'_>, scopes: &str) -> Result<()> {
    let query = key.query("UPDATE connections SET wanted = $3 WHERE server = $1 AND person = $2");
    commit(store, query.bind(scopes)).await.map(drop)
}

/// Says whether the caller alone may now renew this version of the tokens.
pub async fn claim(store: &Store, key: Key<'_>, version: i64, lease: Duration) -> Result<bool> {
    let query = key.query(
        "UPDATE connections SET busy_until = (SELECT now FROM clock) + $4, failure = NULL
         WHERE server = $1 AND person = $2 AND version = $3 AND busy_until <= (SELECT now FROM clock)",
    );
    commit(store, query.bind(version).bind(millis(lease))).await
}

/// Ends a claim with new tokens, or with none. It changes nothing if a person has signed in or out
/// meanwhile, and says so.
pub async fn renew(
    store: &Store,
    key: Key<'_>,
    version: i64,
    tokens: Option<Vec<u8>>,
) -> Result<bool> {
    let query = key.query(
        "UPDATE connections SET tokens = $4, version = $5, busy_until = 0
         WHERE server = $1 AND person = $2 AND version = $3",
    );
    commit(store, query.bind(version).bind(tokens).bind(rand::random::<i64>())).await
}

/// Ends a claim that failed. Nobody tries again during `pause`.
pub async fn fail(
    store: &Store,
    key: Key<'_>,
    version: i64,
    why: &str,
    pause: Duration,
) -> Result<()> {
    let query = key.query(
        "UPDATE connections SET failure = $4, busy_until = (SELECT now FROM clock) + $5
         WHERE server = $1 AND person = $2 AND version = $3",
    );
    commit(store, query.bind(version).bind(why).bind(millis(pause))).await.map(drop)
}

/// Gives the URL and the tokens that it had.
pub async fn remove(
    db: &mut Connection,
    key: Key<'_>,
) -> Result<Option<(String, Option<Vec<u8>>)>> {
    let query = key
        .query("DELETE FROM connections WHERE server = $1 AND person = $2 RETURNING url, tokens");
    let row = query.fetch_optional(db).await?;
    row.map(|row| Ok((row.try_get("url")?, row.try_get("tokens")?))).transpose()
}

pub async fn begin_consent(
    store: &Store,
    key: Key<'_>,
    state: &str,
    sealed: Vec<u8>,
    lifetime: Duration,
) -> Result<()> {
    let query = key.query(
        "INSERT INTO consents (server, person, state, sealed, expires)
         SELECT $1, $2, $3, $4, now + $5 FROM clock WHERE true
         ON CONFLICT (server, person) DO UPDATE SET state = $3, sealed = $4, expires = excluded.expires",
    );
    commit(store, query.bind(state).bind(sealed).bind(millis(lifetime))).await.map(drop)
}

/// It can be taken once, in time, by the person who began it.
pub async fn take_consent(store: &Store, key: Key<'_>, state: &str) -> Result<Option<Vec<u8>>> {
    let query = key.query(
        "DELETE FROM consents WHERE server = $1 AND person = $2 AND state = $3
         AND expires > (SELECT now FROM clock) RETURNING sealed",
    );
    let mut db = store.begin().await?;
    let row = query.bind(state).fetch_optional(&mut *db).await?;
    db.commit().await?;
    Ok(row.map(|row| row.try_get("sealed")).transpose()?)
}
