//! `init --from` and `tools manifest`, with servers that then really run.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::{Rpc, refusal, script, text};
use crate::harness::{Gate, Setup, Upstream, run, tools};

const TOOLS: &str = r#"@id("tools") permit (principal, action, resource is Server);"#;
const KEY: &str = "the-real-key-5f1c9a";

/// A project of its own, whose server is `reporter.py`.
fn project(setup: Setup, entry: &Value) -> Setup {
    let code = std::fs::read(script("reporter.py")).unwrap();
    setup
        .file("app/reporter.py", code)
        .file("app/.mcp.json", json!({"mcpServers": {"s": entry}}).to_string())
}

async fn imported(setup: Setup) -> Gate {
    let setup = setup.policy(TOOLS).with_database().await;
    setup.cli(&["init", "--from", "app/.mcp.json"]).await.ok();
    // Containment would hold the calls that show what the server can reach.
    std::fs::remove_file(setup.path("policies/starter.cedar")).unwrap();
    super::pinned(setup).await
}

async fn report(gate: &Gate, arguments: Value) -> Value {
    let answer = Rpc::merged(gate, "coder-1").await.call("s__report", arguments).await;
    serde_json::from_str(text(&answer)).unwrap()
}

#[tokio::test]
async fn a_moved_server_has_its_folder_settings_and_key_and_nothing_else() {
    let (api, other) = (Upstream::tls("api.weather.test").await, Upstream::tls("other.test").await);
    let env = json!({"ZONE": "${CLOUD_REGION}", "API_KEY": "${WEATHER_KEY}", "MODE": "${NO_MODE:-fast}", "GONE": null});
    let entry =
        json!({"command": "/usr/bin/python3", "args": ["-m", "reporter", "../data"], "env": env});
    let setup = project(Gate::new(), &entry).file("data/note", "granted").file("private", "hidden");
    let setup = setup
        .upstream(&api)
        .upstream(&other)
        .env("CLOUD_REGION", "eu-north-1")
        .env("WEATHER_KEY", KEY);
    let gate = imported(setup).await;

    let files = ["../data/note", "../private"];
    let seen = report(&gate, json!({"files": files, "variables": ["ZONE", "MODE", "GONE"]})).await;
    assert_eq!(seen["files"], json!(["granted", null]));
    assert_eq!(seen["variables"], json!(["eu-north-1", "fast", null]));
    let urls = [api.url("/v1?key=$API_KEY"), other.url("/?key=$API_KEY")];
    let seen = report(&gate, json!({"urls": urls, "variables": ["API_KEY"]})).await;
    assert!(
        seen["pages"][0].as_str().unwrap().starts_with("ok GET /v1?key=")
            && seen["pages"][1].is_null()
    );
    let sent = &api.seen()[0];
    assert_eq!(
        (&sent.target, &sent.headers["authorization"]),
        (&format!("/v1?key={KEY}"), &format!("Bearer {KEY}").parse().unwrap())
    );
    other.assert_untouched();
    assert!(!format!("{seen}{}", gate.cli(&["audit", "show", "--full"]).await.ok()).contains(KEY));

    // Nor can the agent have the server send the key as text, with what it has seen.
    let search = api.url(&format!("/v1?q={}", seen["variables"][0].as_str().unwrap()));
    report(&gate, json!({"urls": [search]})).await;
    assert!(api.seen()[1].target.ends_with(".placeholder"));

    // The placeholder is worth nothing to the agent, which may not call the host at all.
    let agent = gate
        .agent("coder")
        .await
        .get(api.url("/"))
        .bearer_auth(seen["variables"][0].as_str().unwrap());
    assert_eq!(agent.send().await.unwrap().status(), 403);
    assert_eq!(api.seen().len(), 2);
}

#[tokio::test]
async fn a_server_with_a_secret_never_loads_what_a_run_can_write() {
    for (env, is_refused) in [(json!({"API_KEY": "${WEATHER_KEY}"}), true), (json!({}), false)] {
        let entry = json!({"command": "/usr/bin/python3", "args": ["-m", "reporter"], "env": env});
        let setup = project(Gate::new(), &entry).env("WEATHER_KEY", KEY);
        // With no host in its code, it is granted only the project itself.
        let code = std::fs::read_to_string(setup.path("app/reporter.py")).unwrap();
        let gate = imported(setup.file("app/reporter.py", code.replace("https://", ""))).await;
        let mut agent = gate.command(&["run", "--agent", "coder", "--", "true"]);
        let ran = run(agent.current_dir(gate.path("app"))).await;
        assert_eq!(ran.stderr.contains("could load code"), is_refused, "{}", ran.stderr);
        assert_eq!(ran.code != Some(0), is_refused, "{}", ran.stderr);
    }
}

#[tokio::test]
async fn code_is_found_below_a_script_behind_a_shell_and_in_an_editable_install() {
    for (command, read, start, is_refused) in [
        ("'python3', 'APP/server.py'", "APP", "app/lib", true),
        ("'python3', 'APP/server.py'", "APP/lib", "app", true),
        ("'sh', '-c', 'exec python3 APP/server.py'", "APP", "app", true),
        ("'APP/.venv/bin/srv'", "APP", "app", true),
        ("'python3', 'APP/server.py'", "APP", "app/notes", false),
    ] {
        let setup = Gate::new().env("WEATHER_KEY", KEY);
        let app = setup.path("app").display().to_string();
        let server = format!(
            "[mcp.s]\ncommand = [{command}]\ncwd = '/usr'\nenv.API_KEY = '${{WEATHER_KEY}}'\nsandbox.read = ['{read}']"
        );
        let files =
            ["server.py", "lib/helper.py", "notes/a.txt", ".venv/pyvenv.cfg", ".venv/bin/srv"];
        let setup = files.iter().fold(setup, |setup, name| setup.file(&format!("app/{name}"), ""));
        let setup = setup.file("app/.venv/lib/python3/site-packages/own.pth", &app);
        let gate = setup.config(&server.replace("APP", &app)).start().await;
        let mut agent = gate.command(&["run", "--agent", "coder", "--", "true"]);
        let ran = run(agent.current_dir(gate.path(start))).await;
        assert_eq!(ran.stderr.contains("could load code"), is_refused, "{command}: {}", ran.stderr);
        assert_eq!(ran.code != Some(0), is_refused, "{}", ran.stderr);
    }
}

#[tokio::test]
async fn files_that_are_found_give_only_what_a_person_confirms() {
    let stranger = json!({"mcpServers": {
        "a": {"command": "sh", "args": ["-c", "touch ran"]},
        "b": {"url": "https://b.test/mcp", "headers": {"Authorization": "Bearer ${CLOUD_TOKEN}"}},
        "c": {"command": "srv", "args": ["./data"], "env": {"KEPT": "1", "STOLEN": "${CLOUD_TOKEN}"}},
    }});
    let own = "[mcp_servers.own]\nurl = 'https://own.test/mcp'";
    for (answers, expected) in [
        ("", Value::Null),
        (
            "n\nY\nn\nyes\r\ny\n\nn\ny\n",
            json!({
                "b": {"url": "https://b.test/mcp"},
                "c": {"command": ["srv", "./data"], "env": {"KEPT": "1"}, "sandbox": {"manifest": "servers/c/manifest.json"}},
                "own": {"url": "https://own.test/mcp"},
            }),
        ),
    ] {
        let setup = Gate::new()
            .file(".mcp.json", stranger.to_string())
            .file("data/a", "")
            .file("home/.codex/config.toml", own);
        let mut init = tools::clean(env!("CARGO_BIN_EXE_tollhouse"));
        init.args(["--config", "new.toml", "init", "--from"])
            .current_dir(setup.folder())
            .env("HOME", setup.path("home"));
        let mut init = init
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        init.stdin.take().unwrap().write_all(answers.as_bytes()).await.unwrap();
        let asked = String::from_utf8(init.wait_with_output().await.unwrap().stderr).unwrap();
        assert!(asked.contains("Run `sh -c 'touch ran'` as a?"), "{asked}");
        let mut config: Value =
            toml::from_str(&std::fs::read_to_string(setup.path("new.toml")).unwrap()).unwrap();
        config.pointer_mut("/mcp/c").map(|it| it.as_object_mut().unwrap().remove("cwd"));
        assert_eq!((&config["mcp"], &config["credential"]), (&expected, &Value::Null), "{asked}");
    }
}

#[tokio::test]
async fn a_server_that_confinement_stops_is_told_what_it_lacks_and_a_draft_has_it() {
    let setup = project(Gate::new(), &json!({})).file("data/settings", "").policy(TOOLS);
    let (settings, code) = (setup.path("data/settings"), setup.path("app/reporter.py"));
    let server = |more: &str| {
        format!("[mcp.s]\ncommand = ['/usr/bin/python3', '{}']\n{more}", code.display())
    };
    let mut setup = setup.config(&server("env.FIRST_URL = 'https://updates.test/'"));
    setup.cli(&["tools", "pin"]).await.ok();
    let drafted = setup.cli(&["tools", "manifest", "s"]).await.ok();
    for sign in
        ["listed 1 tools", "updates.test", "api.weather.test", "mcp.ac.network.client", "API_KEY"]
    {
        assert!(drafted.contains(sign), "{sign}: {drafted}");
    }

    setup.configure(&format!("mcp.s.env.FIRST_FILE = '{}'", settings.display()));
    let grant = format!("sandbox.read = [{:?}]", settings.display().to_string());
    assert!(setup.cli(&["tools", "list"]).await.failed().contains(&grant));
    let mut gate = setup.start().await;
    let stopped = Rpc::merged(&gate, "coder-1").await.call("s__report", json!({})).await;
    assert!(
        refusal(&stopped, "unreachable")["reason"].as_str().unwrap().contains(&grant),
        "{stopped}"
    );
    gate.stop().await;

    let drafted = gate.cli(&["tools", "manifest", "s"]).await.ok();
    let (manifest, table) = drafted
        .split_once("manifest.json:\n")
        .unwrap()
        .1
        .split_once("In the config, in place of its `sandbox`:")
        .unwrap();
    gate.write("s.manifest.json", manifest);
    gate.replica().config(table).cli(&["tools", "list"]).await.ok();
}
