//! A test's own database: the embedded one, or PostgreSQL if `TOLLHOUSE_TEST_POSTGRES` is set.

use std::path::Path;

use sqlx::{AnyConnection, AssertSqlSafe, Connection};

#[derive(Clone)]
pub struct Database {
    pub url: String,
}

impl Database {
    pub async fn create(state: &Path) -> Self {
        let Ok(server) = std::env::var("TOLLHOUSE_TEST_POSTGRES") else {
            return Self::embedded(state);
        };
        // A schema costs far less to make than a database.
        let schema = format!("t{}", tollhouse::base::random::random_id::<12>());
        Self { url: server.clone() }.execute(&format!("CREATE SCHEMA {schema}")).await;
        Self { url: format!("{server}?options=-csearch_path%3D{schema}&application_name={schema}") }
    }

    pub fn embedded(state: &Path) -> Self {
        Self { url: format!("sqlite:{}/tollhouse.db", state.display()) }
    }

    pub fn is_postgres(&self) -> bool {
        self.url.starts_with("postgres")
    }

    pub async fn connect(&self) -> AnyConnection {
        sqlx::any::install_default_drivers();
        AnyConnection::connect(&self.url).await.unwrap()
    }

    /// Runs statements behind the gateway's back, and returns how many rows they changed.
    pub async fn execute(&self, sql: &str) -> u64 {
        let mut connection = self.connect().await;
        let done = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.expect(sql);
        connection.close().await.unwrap();
        done.rows_affected()
    }

    /// Statements that name it then fail.
    pub async fn rename_table(&self, from: &str, to: &str) {
        // Otherwise SQLite's triggers would follow the table.
        let plainly = if self.is_postgres() { "" } else { "PRAGMA legacy_alter_table = ON;" };
        self.execute(&format!("{plainly} ALTER TABLE {from} RENAME TO {to}")).await;
    }

    pub async fn count(&self, sql: &str) -> i64 {
        let query = sqlx::query_scalar(AssertSqlSafe(sql));
        query.fetch_one(&mut self.connect().await).await.expect(sql)
    }
}
