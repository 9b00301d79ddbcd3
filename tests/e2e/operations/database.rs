//! PostgreSQL as operators run it: with TLS, a pooler, several hosts, or a role that may do little.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use super::postgres::Postgres;
use super::routing_to;
use crate::harness::{
    Database, Gate, Setup, Upstream, authority_pem, eventually, problem, server_pem, tools,
};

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
        (format!("{by_name}?sslmode=verify-ca"), "sslrootcert"),
        (format!("{by_name}?sslmode=verify-full"), "certificate"),
    ] {
        let said = refusal(url).await;
        assert!(said.contains(cause), "{said}");
    }
    // A root that the system trusts counts only if the URL names none.
    let trusting = |url: String| Gate::new().env("SSL_CERT_FILE", &ours).on_database(&url);
    let other_root = trusting(format!("{by_name}?sslmode=verify-ca&sslrootcert={theirs}"));
    assert!(other_root.refused().await.contains("certificate"));
    let by_system = trusting(format!("{by_name}?sslrootcert=system")).cli(&["doctor"]).await;
    assert!(by_system.stdout.contains("will make the store"), "{by_system:?}");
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

#[tokio::test]
async fn fsync_may_be_off_only_where_other_servers_keep_the_commits() {
    let unsafe_server = Postgres::start("-c fsync=off").await;
    assert!(Gate::new().on_database(&unsafe_server.url).refused().await.contains("fsync"));
    let like_neon = Postgres::start("-c fsync=off -c neon.safekeepers=keeper:5454").await;
    Gate::new().on_database(&like_neon.url).start().await.stop().await;
}

async fn pay(gate: &Gate, token: &str, path: &str) -> reqwest::Response {
    gate.direct(token).post(gate.url(&format!("/route/bank/{path}"))).send().await.unwrap()
}

async fn hold_approve_and_run(gate: &Gate, token: &str, path: &str) {
    let held = problem(pay(gate, token, path).await, 428).await;
    gate.approve(held["hold"].as_str().unwrap()).await;
    assert_eq!(pay(gate, token, path).await.status(), 200);
}

/// PgBouncer in transaction mode, which hands its few sessions out in turn. Gives its URL.
async fn pooler(setup: &Setup, postgres: &Postgres, more: &str) -> (tokio::process::Child, String) {
    let ip = setup.agents().ip();
    let port = postgres.url.rsplit([':', '/']).nth(1).unwrap();
    setup.write("users", "\"tollhouse\" \"\"");
    setup.write(
        "pgbouncer.ini",
        format!(
            "[databases]\npostgres = host=127.0.0.1 port={port}\n[pgbouncer]\nlisten_addr = {ip}\n\
             unix_socket_dir =\nauth_type = trust\nauth_file = users\npool_mode = transaction\n\
             default_pool_size = 5\nserver_round_robin = 1\n{more}"
        ),
    );
    let mut command = tools::clean("/usr/sbin/pgbouncer");
    // It refuses to run as root.
    command.args(rustix::process::geteuid().is_root().then_some("--user=postgres"));
    let child = command.current_dir(setup.folder()).args(["-q", "pgbouncer.ini"]).spawn().unwrap();
    eventually("PgBouncer", async || std::net::TcpStream::connect((ip, 6432)).ok()).await;
    (child, format!("postgres://tollhouse@{ip}:6432/postgres"))
}

#[tokio::test]
async fn everything_works_through_pgbouncer_in_transaction_mode() {
    let bank = Upstream::plain("bank.test").await;
    let postgres = Postgres::start("-c synchronous_commit=off").await;
    let strict = Gate::new();
    let (_strict, url) = pooler(&strict, &postgres, "").await;
    assert!(strict.on_database(&url).refused().await.contains("ignore_startup_parameters"));

    let budget =
        r#"@id("many") @budget("1000") @window("1h") forbid (principal, action, resource);"#;
    let setup = routing_to(&bank).policy(budget).config("audit.keep_content = '90d'");
    let (_pooler, url) =
        pooler(&setup, &postgres, "ignore_startup_parameters = extra_float_digits").await;
    let mut gate = setup.on_database(&url).start().await;
    let direct = Database { url: postgres.url.clone() };
    let demand_durable = "CREATE FUNCTION demand_durable() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
          ASSERT current_setting('synchronous_commit') = 'on'; RETURN new; END $$;
        CREATE TRIGGER durable BEFORE INSERT ON segments FOR EACH ROW EXECUTE FUNCTION demand_durable()";
    direct.execute(demand_durable).await;

    let tokens = [gate.token("payer", "a").await, gate.token("payer", "b").await];
    let reads = (0..60).map(async |number| {
        let agent = gate.direct(&tokens[number % 2]);
        agent.get(gate.url("/route/bank/")).send().await.unwrap().status()
    });
    let (reads, ()) = tokio::join!(
        futures::future::join_all(reads),
        hold_approve_and_run(&gate, &tokens[0], "pay")
    );
    assert!(reads.iter().all(|status| *status == 200), "{reads:?}");
    gate.outcomes(61).await;
    gate.cli(&["audit", "erase", "--actor", "b", "--yes"]).await.ok();
    gate.cli(&["audit", "export", "--actor", "a"]).await.ok();
    gate.stop().await;
    gate.cli(&["keys", "rotate"]).await.ok();
    let said = gate.stderr();
    let mut faults = said.lines().filter(|line| line.contains("ERROR") || line.contains("WARN"));
    assert!(faults.all(|line| line.contains("policy contain")), "{said}");

    let mut db = Database { url }.connect().await;
    let leaked = "SELECT 1 FROM pg_settings WHERE source = 'session' AND name ~ 'commit|scan|timeout|transaction'";
    for _ in 0..5 {
        assert!(sqlx::raw_sql(leaked).fetch_all(&mut db).await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn of_several_hosts_the_primary_is_used_and_followed() {
    let bank = Upstream::plain("bank.test").await;
    let mut postgres = Postgres::start("").await;
    let mut gate = routing_to(&bank).on_database(&postgres.url).start().await;
    gate.stop().await;
    let (dead, standby) = ((gate.agents().ip(), 1).into(), (gate.agents().ip(), 5433).into());
    postgres.copy_to_standby().await;
    postgres.start_standby(standby).await;
    let [dead, standby]: [std::net::SocketAddr; 2] = [dead, standby];
    gate.configure(&format!(
        "database = '{}'",
        postgres.url.replace('@', &format!("@{dead},{standby},"))
    ));
    gate.start_again().await;
    let token = gate.token("payer", "a").await;
    hold_approve_and_run(&gate, &token, "first").await;
    // An outcome still on its way would reach the standby, which never had its call.
    gate.outcomes(1).await;

    postgres.let_standby_take_over().await;
    // The standby heard of nothing since it was copied.
    let is_frozen = async || (pay(&gate, &token, "first").await.status() == 403).then_some(());
    eventually("the gateway to find the new primary", is_frozen).await;
    gate.cli(&["thaw", "--all"]).await.ok();
    let is_thawed = async || (pay(&gate, &token, "second").await.status() != 403).then_some(());
    eventually("the thaw to be read", is_thawed).await;
    hold_approve_and_run(&gate, &token, "second").await;
    assert_eq!(bank.seen().len(), 2);
    gate.stop().await;
}
