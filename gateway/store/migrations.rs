//! The embedded `migrations/`, and how far a store has got with them.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use include_dir::{Dir, File, include_dir};
use miette::{bail, miette};
use sqlx::SqlStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

use super::{Dialect, Result, Store};
use super::{Transaction, activity, log};
use crate::base::text::thousands;

static SQLITE: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations/sqlite");
static POSTGRES: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations/postgres");

/// The migration that makes the table `segments`. The next one drops `records`.
pub(super) const SEGMENTS: i64 = 12;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Schema {
    /// The database has no store.
    Missing,
    /// Release 89fddcc made it. Its log can be read and added to as it is.
    Format1,
    /// A gateway has begun to migrate it.
    Migrating,
    Current,
}

impl Store {
    /// A store that a newer release has migrated is an error.
    pub async fn schema(&self) -> miette::Result<Schema> {
        let Some(applied) = self.last_migration().await? else { return Ok(Schema::Missing) };
        let newest = self.migrations()?.iter().map(|migration| migration.version).max();
        match Some(applied).cmp(&newest) {
            Ordering::Less if applied < SEGMENTS => Ok(Schema::Format1),
            Ordering::Less => Ok(Schema::Migrating),
            Ordering::Equal => Ok(Schema::Current),
            Ordering::Greater => bail!(
                help = "Use that release, or restore a backup from before the upgrade.",
                "a newer release of Tollhouse has migrated this store"
            ),
        }
    }

    /// Makes the store, or brings it up to date. The caller holds the state folder's lock.
    pub async fn migrate(&self) -> miette::Result<()> {
        // The migrator itself needs the right to create tables, even with nothing to do.
        let schema = self.schema().await?;
        if schema == Schema::Current {
            return Ok(());
        }
        let mut migrations = self.migrations()?;
        migrations.sort_by_key(|migration| migration.version);
        let migrated = async {
            if schema != Schema::Missing {
                let early = migrations.iter().filter(|migration| migration.version <= SEGMENTS);
                self.apply(early.cloned().collect()).await?;
                self.move_records().await?;
            }
            self.apply(migrations).await?;
            activity::count(self, None, reporter("counting the log's calls")).await
        };
        migrated.await.map_err(|error| {
            let help = "If a table already exists, an older dump was restored over a newer store. Restore it into an empty database.";
            match self.dialect {
                Dialect::Postgres => miette!(help = help, "cannot bring the store up to date: {error}"),
                Dialect::Sqlite => miette!("cannot bring the store up to date: {error}"),
            }
        })
    }

    async fn begin_migrating(&self) -> Result<Transaction> {
        let mut db = self.begin().await?;
        if self.dialect == Dialect::Postgres {
            // Not `holds::lock`, whose key comes from a table that may not be there yet.
            let lock = "SELECT 1 FROM pg_advisory_xact_lock(hashtextextended($1, 0))";
            sqlx::query(lock).bind("\nmigration").execute(&mut *db).await?;
        }
        Ok(db)
    }

    async fn apply(&self, migrations: Vec<Migration>) -> Result<()> {
        let mut migrator = Migrator::with_migrations(migrations);
        // Its own lock belongs to a session, which a pooler shares out.
        migrator.set_locking(false);
        // Another replica may have gone further.
        migrator.set_ignore_missing(true);
        let mut db = self.begin_migrating().await?;
        migrator.run_direct(None, &mut *db, false).await.map_err(sqlx::Error::from)?;
        Ok(db.commit().await?)
    }

    /// In steps, so that it needs little spare room and goes on where a killed gateway left off.
    async fn move_records(&self) -> Result<()> {
        tracing::info!("migrating the log, which takes a while if it is long");
        let total = log::log_sizes(&mut *self.connection().await?).await?.into_values().sum();
        let (mut report, mut done) = (reporter("migrating the log"), 0);
        let mut after = (String::new(), i64::MIN);
        loop {
            let mut db = self.begin_migrating().await?;
            let moved = match self.last_migration().await? {
                Some(SEGMENTS) => {
                    log::format1::move_some(&mut db, self.dialect, &mut after).await?
                }
                _ => 0,
            };
            db.commit().await?;
            done += moved;
            report(if moved == 0 { total } else { done }, total);
            if moved == 0 {
                log::index_by_actor(self, None).await?;
                tracing::info!("the log is migrated");
                return Ok(());
            }
        }
    }

    async fn last_migration(&self) -> Result<Option<i64>> {
        let table = match self.dialect {
            Dialect::Sqlite => "SELECT 1 FROM sqlite_master WHERE name = '_sqlx_migrations'",
            Dialect::Postgres => "SELECT 1 WHERE to_regclass('_sqlx_migrations') IS NOT NULL",
        };
        if sqlx::query(table).fetch_optional(&mut *self.connection().await?).await?.is_none() {
            return Ok(None);
        }
        let last = "SELECT version FROM _sqlx_migrations ORDER BY version DESC LIMIT 1";
        Ok(sqlx::query_scalar(last).fetch_optional(&mut *self.connection().await?).await?)
    }

    fn migrations(&self) -> miette::Result<Vec<Migration>> {
        let folder = match self.dialect {
            Dialect::Sqlite => &SQLITE,
            Dialect::Postgres => &POSTGRES,
        };
        let read = |file| migration(file).ok_or_else(|| miette!("bad migration {:?}", file.path()));
        folder.files().map(read).collect()
    }
}

/// Says how far a long job has come, every few seconds and at its end.
fn reporter(job: &'static str) -> impl FnMut(i64, i64) {
    let mut last = Instant::now();
    move |done, total| {
        if done == total || last.elapsed() >= REPORT_INTERVAL {
            last = Instant::now();
            tracing::info!("{job}: {} of {} records", thousands(done), thousands(total));
        }
    }
}

fn migration(file: &'static File) -> Option<Migration> {
    let (version, name) = file.path().file_stem()?.to_str()?.split_once('_')?;
    let sql = SqlStr::from_static(file.contents_utf8()?);
    Some(Migration::new(version.parse().ok()?, name.into(), MigrationType::Simple, sql, false))
}
