//! `tollhouse doctor`.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::{Gate, PERMIT_ALL, Setup, Upstream, run, tools};

/// The remedy for each fault that it finds, by the check's name.
async fn remedies(setup: &Setup) -> Vec<(String, String)> {
    let ran = setup.cli(&["doctor", "--json"]).await;
    let findings = ran.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let faults: Vec<_> = findings
        .filter(|f| f["ok"] == false)
        .map(|f| (text(&f["id"]), text(&f["remedy"])))
        .collect();
    assert_eq!(ran.code, Some(i32::from(!faults.is_empty())), "{ran:?}");
    faults
}

#[tokio::test]
async fn a_sound_set_up_passes_before_and_after_its_first_start() {
    let setup = Gate::new().policy(PERMIT_ALL).with_database().await;
    assert_eq!(remedies(&setup).await, []);
    assert!(!setup.path(".tollhouse").exists());
    let gate = setup.start().await;
    assert!(gate.cli(&["doctor"]).await.ok().contains("a gateway is running"));
}

#[tokio::test]
async fn each_fault_comes_with_its_remedy() {
    let mut gate = Gate::new().policy(PERMIT_ALL).start().await;
    gate.stop().await;
    let idp = Upstream::plain("idp.test").await;
    let server = json!(["/usr/bin/python3", tools::source("tests/e2e/sandbox/prying.py")]);
    gate.configure(&format!(
        "issuer = [{{ url = 'http://{}' }}]\nmcp.absent = {{ command = ['no-such-server'], sandbox = false }}\nmcp.new.command = {server}",
        idp.address
    ));
    gate.configure("audit.checkpoint_file = 'absent/checkpoints'");
    gate.configure("approval.notify.wake = { url = 'https://wake.test', secret = '${UNSET}' }");
    for path in [".tollhouse", ".tollhouse/root.key"] {
        std::fs::set_permissions(gate.path(path), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let _squatter = std::net::TcpListener::bind(gate.console()).unwrap();

    let found = remedies(&gate).await;
    let expected = [
        ("keys and store", "chmod 700"),
        ("listeners", "listen.console"),
        ("console and notifications", "environment"),
        ("checkpoint export", "Make its folder"),
        ("issuer", "Check its URL"),
        ("server absent", "`command`"),
        ("server new", "tollhouse tools pin new"),
    ];
    assert_eq!(found.len(), expected.len(), "{found:?}");
    for ((id, remedy), (name, advice)) in found.iter().zip(expected) {
        assert!(id.starts_with(name) && remedy.contains(advice), "{found:?}");
    }
    gate.write("policies/broken.cedar", "permit (");
    assert!(gate.cli(&["doctor"]).await.failed().contains("broken.cedar:1"));
}

#[tokio::test]
async fn a_terminal_without_the_running_gateways_variables_finds_no_fault() {
    let key = "credential = [{ host = 'api.test', value = 'Bearer ${API_KEY}' }]";
    let mut gate =
        Gate::new().policy(PERMIT_ALL).config(key).env("API_KEY", "marker-key").start().await;
    let mut doctor = gate.command(&["doctor"]);
    doctor.env_remove("API_KEY");
    assert!(run(&mut doctor).await.ok().contains("not checked"));
    gate.stop().await;
    assert!(run(&mut doctor).await.failed().contains("API_KEY"));
}
