//! What the database itself shows of a restore or a failover.

use sqlx::AssertSqlSafe;

use super::{Connection, Dialect, Result};

/// Where the store lives. Its parts are empty until a gateway has first written them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// Changes when the tables are restored from a backup.
    pub copy: String,
    /// Changes when a standby is promoted, or after a point-in-time recovery.
    pub server: String,
    /// Changes when the server starts, as it must after its files are put back.
    pub started: String,
}

pub struct Status {
    pub recorded: Lineage,
    pub actual: Lineage,
    /// When commits were last found to be lost.
    pub last_loss: i64,
    /// The size of the log that was asked about, or 0 if there is no such log.
    pub log_size: i64,
}

/// A restored table has a new OID. The name of a WAL file starts with the timeline, which each
/// promotion changes. Aurora has no such files, and its failover loses no commit.
const POSTGRES_LINEAGE: &str = "to_regclass('holds')::oid::text,
    CASE WHEN to_regproc('aurora_version') IS NOT NULL THEN 'aurora'
         ELSE (pg_control_system()).system_identifier || ' '
              || left(pg_walfile_name(pg_current_wal_lsn()), 8) END,
    extract(epoch FROM pg_postmaster_start_time())::text";
const SQLITE_LINEAGE: &str = "'embedded', 'embedded', ''";

pub async fn status(db: &mut Connection, dialect: Dialect, log: &str) -> Result<Status> {
    let lineage = match dialect {
        Dialect::Postgres => POSTGRES_LINEAGE,
        Dialect::Sqlite => SQLITE_LINEAGE,
    };
    let query = sqlx::query_as(AssertSqlSafe(format!(
        "SELECT copy, server, started, {lineage}, last_loss,
                coalesce((SELECT size FROM logs WHERE id = $1), 0)
         FROM recovery"
    )));
    let (old_copy, old_server, old_start, copy, server, started, last_loss, log_size) =
        query.bind(log).fetch_one(db).await?;
    Ok(Status {
        recorded: Lineage { copy: old_copy, server: old_server, started: old_start },
        actual: Lineage { copy, server, started },
        last_loss,
        log_size,
    })
}

pub async fn record_lineage(db: &mut Connection, lineage: &Lineage) -> Result<()> {
    let query = sqlx::query("UPDATE recovery SET copy = $1, server = $2, started = $3");
    query.bind(&lineage.copy).bind(&lineage.server).bind(&lineage.started).execute(db).await?;
    Ok(())
}

/// Makes a copy of the embedded store show as restored, however it is put back.
pub(super) async fn mark_as_backup(copy: &mut Connection) -> Result<()> {
    sqlx::raw_sql("UPDATE recovery SET copy = 'backup'").execute(copy).await?;
    Ok(())
}

pub async fn record_loss(db: &mut Connection, time: i64) -> Result<()> {
    sqlx::query("UPDATE recovery SET last_loss = $1").bind(time).execute(db).await?;
    Ok(())
}

pub async fn legal_holds_are_confirmed(db: &mut Connection) -> Result<bool> {
    let query = sqlx::query_scalar::<_, i64>("SELECT legal_holds_unconfirmed FROM recovery");
    Ok(query.fetch_one(db).await? == 0)
}

pub async fn doubt_legal_holds(db: &mut Connection) -> Result<()> {
    sqlx::query("UPDATE recovery SET legal_holds_unconfirmed = 1").execute(db).await?;
    Ok(())
}

pub async fn confirm_legal_holds(db: &mut Connection) -> Result<()> {
    sqlx::query("UPDATE recovery SET legal_holds_unconfirmed = 0").execute(db).await?;
    Ok(())
}
