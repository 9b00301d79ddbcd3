//! `init`, `serve` and `demo`, and the files that they read.

mod demo;

use crate::harness::{Gate, PERMIT_ALL, Upstream, problem};

#[tokio::test]
async fn init_writes_a_gateway_that_permits_nothing_and_overwrites_nothing() {
    let empty = tempfile::tempdir().unwrap();
    let tollhouse = async |args: &[&str]| {
        let mut command = crate::harness::tools::clean(env!("CARGO_BIN_EXE_tollhouse"));
        crate::harness::run(command.current_dir(&empty).args(args)).await
    };
    assert!(tollhouse(&["serve"]).await.failed().contains("tollhouse init"));
    assert!(tollhouse(&["init", "--pack", "nope"]).await.failed().contains("nope"));
    assert!(!empty.path().join("tollhouse.toml").exists());
    assert!(tollhouse(&["init"]).await.ok().contains("wrote  policies/starter.cedar"));
    tollhouse(&["token", "--agent", "coder"]).await.ok();

    // Every example in the comments is valid once its marks are removed.
    let written = std::fs::read_to_string(empty.path().join("tollhouse.toml")).unwrap();
    let example = regex::Regex::new(r"(?m)^# (\[|\w+ = )").unwrap();
    let config = example.replace_all(&written, "$1").into_owned();
    assert!(tollhouse::app::Config::parse("tollhouse.toml".into(), config).unwrap().mcp.len() == 2);

    let api = Upstream::tls("api.test").await;
    let setup = Gate::new().upstream(&api);
    assert!(setup.cli(&["init"]).await.ok().contains("kept   tollhouse.toml"));
    let gate = setup.start().await;
    problem(gate.agent("coder").await.get(api.url("/")).send().await.unwrap(), 403).await;
    api.assert_untouched();
}

#[tokio::test]
async fn init_moves_a_clients_servers_behind_the_gateway() {
    let script = crate::harness::tools::source("tests/e2e/sandbox/prying.py");
    let server = serde_json::json!({ "command": "/usr/bin/python3", "args": [script] });
    let client = serde_json::json!({ "mcpServers": { "local": server } });
    let setup = Gate::new().file("client.json", client.to_string());

    let said = setup.cli(&["init", "--from", "client.json"]).await.ok();
    assert!(said.contains("added  local") && said.contains(r#""stdio""#), "{said}");
    setup.cli(&["tools", "pin"]).await.ok();
    assert_eq!(setup.cli(&["tools", "list", "--json"]).await.json()[0]["id"], "local/pry");

    let before = std::fs::read(setup.path("tollhouse.toml")).unwrap();
    assert!(setup.cli(&["init", "--from", "client.json"]).await.failed().contains("already has"));
    assert!(setup.cli(&["init", "--from", "absent.json"]).await.failed().contains("absent.json"));
    assert_eq!(std::fs::read(setup.path("tollhouse.toml")).unwrap(), before);
}

#[tokio::test]
async fn a_mistake_in_the_config_shows_its_line_and_a_remedy() {
    for (lines, cause) in [
        ("[approval]\nexpire = '0s'", "above zero"),
        ("[approval]\nexpire = '-1h'", "not a duration"),
        ("[approval]\nwait = 3", "expected a string"),
        ("[approval]\nexpires = '1h'", "unknown field `expires`"),
        ("[limits]\nrate = 0", "nonzero"),
        ("[limits]\nbody = '0 B'", "above zero"),
        ("[listen]\nagents = 'everywhere'", "socket address"),
        ("\n[route.'a/b']\nurl = 'https://a.test'", "letters, digits"),
        ("\ndatabase = 'mysql://x'", "not a PostgreSQL URL"),
        ("\ndatabase = 'postgres://${UNSET}'", "UNSET is unset"),
        ("\n[[issuer]]\nurl = 'http://idp.test'", "cannot be fetched safely"),
    ] {
        let setup = Gate::new();
        let listen = format!(
            "listen = {{ agents = '{}', console = '{}' }}",
            setup.agents(),
            setup.console()
        );
        let first = if lines.contains("[listen]") { "" } else { &listen };
        setup.write("tollhouse.toml", format!("{first}\n{lines}\n"));
        let said = setup.cli(&["serve"]).await.failed();
        for part in [cause, "tollhouse.toml:3:", lines.lines().nth(1).unwrap(), "help:"] {
            assert!(said.contains(part), "{part:?} is not in {said}");
        }
    }
}

#[tokio::test]
async fn a_config_saved_on_windows_reads_the_same() {
    let setup = Gate::new().file("tollhouse.toml", "\u{feff}# note\r\n\r\nstate = 'elsewhere'\r\n");
    setup.cli(&["token", "--agent", "a"]).await.ok();
    assert!(setup.path("elsewhere/root.key").exists());
}

#[tokio::test]
async fn a_used_store_opens_only_with_its_own_root_secret() {
    let mut gate = Gate::new().policy(PERMIT_ALL).start().await;
    gate.stop().await;
    let file = gate.path(".tollhouse/root.key");
    let root = std::fs::read(&file).unwrap();

    std::fs::remove_file(&file).unwrap();
    assert!(gate.cli(&["serve"]).await.failed().contains("there is no root secret"));
    assert!(!file.exists());
    std::fs::write(&file, "ab".repeat(32)).unwrap();
    assert!(gate.cli(&["serve"]).await.failed().contains("not this store's root secret"));
    std::fs::write(&file, root).unwrap();
    gate.start_again().await;
}

#[tokio::test]
async fn a_taken_port_is_named() {
    let gate = Gate::new().start().await;
    let said = gate.cli(&["serve"]).await.failed();
    assert!(said.contains(&gate.agents().to_string()) && said.contains("listen.agents"), "{said}");
}
