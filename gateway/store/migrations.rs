//! Applies the embedded `migrations/`.

use include_dir::{Dir, File, include_dir};
use miette::{IntoDiagnostic, WrapErr, miette};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{AnyPool, SqlStr};

use super::Dialect;

static SQLITE: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations/sqlite");
static POSTGRES: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations/postgres");

pub(super) async fn run(pool: &AnyPool, dialect: Dialect) -> miette::Result<()> {
    let folder = match dialect {
        Dialect::Sqlite => &SQLITE,
        Dialect::Postgres => &POSTGRES,
    };
    let migrations = folder
        .files()
        .map(|file| migration(file).ok_or_else(|| miette!("bad migration {:?}", file.path())))
        .collect::<miette::Result<_>>()?;
    let migrator = Migrator::with_migrations(migrations);
    migrator.run(pool).await.into_diagnostic().wrap_err("cannot bring the store up to date")
}

fn migration(file: &'static File) -> Option<Migration> {
    let (version, name) = file.path().file_stem()?.to_str()?.split_once('_')?;
    let sql = SqlStr::from_static(file.contents_utf8()?);
    Some(Migration::new(version.parse().ok()?, name.into(), MigrationType::Simple, sql, false))
}
