//! PostgreSQL as operators run it: with TLS, and with a role that may do little.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::postgres::Postgres;
use crate::harness::{Database, Gate, authority_pem, server_pem};

#[tokio::test]
async fn a_server_is_verified_as_libpq_would() {
    let mut postgres = Postgres::start("").await;
    let files = tempfile::tempdir().unwrap();
    std::fs::set_permissions(files.path(), Permissions::from_mode(0o755)).unwrap();
    let stranger = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().cert.pem();
    let [ours, theirs, server] =
        [("ours", authority_pem()), ("theirs", stranger), ("server", server_pem("localhost"))].map(
            |(name, pem)| {
                std::fs::write(files.path().join(name), pem).unwrap();
                files.path().join(name).display().to_string()
            },
        );
    let refusal = async |url: String| Gate::new().on_database(&url).refused().await;
    let said = refusal(format!("{}?sslrootcert={ours}", postgres.url)).await;
    assert!(said.contains("does not support TLS") && said.contains("sslmode=disable"), "{said}");

    postgres.serve_tls(&server).await;
    let by_name = postgres.url.replace("127.0.0.1", "localhost");
    for (url, cause) in [
        (format!("{by_name}?sslmode=require&sslrootcert={theirs}"), "certificate"),
        (format!("{}?sslrootcert={ours}", postgres.url), "certificate"),
        (format!("{by_name}?channel_binding=require"), "channel_binding"),
    ] {
        let said = refusal(url).await;
        assert!(said.contains(cause), "{said}");
    }
    let direct = Database { url: postgres.url.clone() };
    assert_eq!(direct.count("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").await, 0);

    let mut gate = Gate::new().on_database(&format!("{by_name}?sslrootcert={ours}")).start().await;
    assert_eq!(direct.count("SELECT count(*) FROM pg_stat_ssl WHERE NOT ssl").await, 0);
    gate.stop().await;
}

#[tokio::test]
async fn a_role_that_may_not_create_tables_runs_on_a_migrated_store() {
    let postgres = Postgres::start("").await;
    let mut gate = Gate::new().on_database(&postgres.url).start().await;
    gate.stop().await;
    let role = "CREATE ROLE worker LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
                GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO worker";
    gate.database().execute(role).await;
    gate.configure(&format!("database = '{}'", postgres.url.replace("tollhouse@", "worker@")));
    gate.start_again().await;
    gate.cli(&["freeze", "--all"]).await.ok();
    gate.stop().await;
}
