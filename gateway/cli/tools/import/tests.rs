use serde_json::json;

use super::*;
use crate::app::Config;

struct Project(tempfile::TempDir);

impl Project {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string().trim_end_matches('/').into()
    }

    /// The config that a file gives, as it is written and as it loads.
    fn import(&self, name: &str, text: &str) -> (Imported, toml::Table) {
        let saved = format!("\u{feff}{text}").replace('\n', "\r\n");
        let file =
            ClientFile::parse(self.path(name).as_ref(), &saved, self.0.path()).unwrap().unwrap();
        let bridge = ["tollhouse".into(), "stdio".into()];
        let imported =
            import(&[file], self.0.path(), &BTreeSet::new(), Vec::new(), &bridge, Questions(false))
                .unwrap();
        Config::parse("t.toml".into(), imported.toml.clone()).unwrap();
        let config = imported.toml.parse().unwrap();
        (imported, config)
    }

    fn server(&self, name: &str, text: &str) -> Value {
        json!(self.import(name, text).1["mcp"]["s"])
    }
}

#[test]
fn each_clients_spelling_gives_the_same_server() {
    let project = Project::new();
    std::fs::create_dir(project.path("data")).unwrap();
    let usual = |key: &str, folder: &str, region: &str, token: &str| {
        let env = json!({"ZONE": region, "API_TOKEN": token, "UNSET": null});
        json!({key: {"s": {"command": "srv", "args": [format!("{folder}/data"), 8], "env": env}}})
            .to_string()
    };
    let opencode = r#"{"mcp": {"s": {"type": "local", "command": ["srv", "DIR/data", "8"], // A comment.
        "environment": {"ZONE": "{env:A_REGION}", "API_TOKEN": "{env:A_TOKEN}",},}}}"#;
    let here = project.path("");
    for (name, text) in [
        (".mcp.json", usual("mcpServers", "${CLAUDE_PROJECT_DIR:-.}", "${A_REGION}", "${A_TOKEN}")),
        (
            ".cursor/mcp.json",
            usual("mcpServers", "${workspaceFolder}", "${env:A_REGION}", "${env:A_TOKEN}"),
        ),
        (
            ".vscode/mcp.json",
            usual("servers", "${workspaceFolder}", "${input:A-REGION}", "${input:A-TOKEN}"),
        ),
        (".gemini/settings.json", usual("mcpServers", &here, "$A_REGION", "${A_TOKEN}")),
        ("opencode.jsonc", opencode.replace("DIR", &here)),
    ] {
        let expected = json!({
            "command": ["srv", project.path("data"), "8"],
            "cwd": here,
            "env": {"ZONE": "${setting:A_REGION}", "API_TOKEN": "${A_TOKEN}"},
            "sandbox": {"manifest": "servers/s/manifest.json", "write": [project.path("data")]},
        });
        assert_eq!(project.server(name, &text), expected, "{name}");
    }
}

#[test]
fn codex_names_its_variables_and_has_none_in_its_values() {
    let project = Project::new();
    let local =
        "[mcp_servers.s]\ncommand = 'sh'\nargs = ['-c', 'echo ${X}']\nenv_vars = ['A_TOKEN']";
    let server = project.server(".codex/config.toml", local);
    assert_eq!(server["command"], json!(["sh", "-c", "echo ${X}"]));
    assert_eq!(server["env"], json!({"A_TOKEN": "${A_TOKEN:-}"}));
    let remote = "model = 'm'\n[mcp_servers.s]\nurl = 'https://a.test/mcp'\nbearer_token_env_var = 'T'\n\
                  http_headers = { X-Mode = 'a', Content-Type = 'application/json' }";
    let (imported, config) = project.import(".codex/config.toml", remote);
    assert_eq!(json!(config["mcp"]["s"]["headers"]), json!({"X-Mode": "a"}));
    assert_eq!(config["credential"][0]["value"].as_str(), Some("Bearer ${T}"));
    let client: Value = toml::from_str(&imported.clients[0].entry).unwrap();
    assert_eq!(
        client,
        json!({"mcp_servers": {"tollhouse": {"command": "tollhouse", "args": ["stdio"]}}})
    );
}

#[test]
fn a_default_and_an_env_file_are_kept() {
    let project = Project::new();
    std::fs::write(
        project.path(".env"),
        "# Ours\r\nexport LEVEL=\"a b\" # why\r\n\r\nAPI_KEY=s3cret\r\n",
    )
    .unwrap();
    let entry = json!({"command": "srv --port ${NO_SUCH_PORT:-80}", "envFile": "${workspaceFolder}/.env", "env": {"A": "${NO_SUCH_MODE:-fast}"}});
    let server =
        project.server(".cursor/mcp.json", &json!({"mcpServers": {"s": entry}}).to_string());
    assert_eq!(server["command"], json!(["srv", "--port", "80"]));
    assert_eq!(
        server["env"],
        json!({"A": "${setting:NO_SUCH_MODE:-fast}", "LEVEL": "a b", "API_KEY": "${S_API_KEY}"})
    );
}

#[test]
fn a_secret_under_any_name_stays_out_of_the_config() {
    let env = json!({
            "DB_PWD": "s3cret",
            "OPENAPI_MCP_HEADERS": r#"{"X-Id": "s3cret"}"#,
            "OTHER_HEADERS": r#"{"Authorization": "Bearer s3cret", "Version": "1"}"#,
            "OPTIONS": "user=${USER_NAME} password=s3cret",
            "API_KEY": "${NO_SUCH_KEY:-s3cret}",
            "USE_AUTH": "true",
     "OTHER_KEY": "s3cret${SUFFIX:-}",
     "OPENAI_API_KEY_2": "s3cret",
     "SSH_PASSPHRASE": "s3cret",
     "GOOGLE_CREDENTIALS": "s3cret",
    });
    let bridge = ["mcp-remote", "https://a.test/mcp", "--header", "Authorization:${AUTH}"];
    let file = json!({"mcpServers": {
        "env": {"command": "x", "args": ["--no-auth", "serve", "@scope/pkg@1.0"], "env": env},
        "url": {"command": "x", "args": ["postgresql://u:s3cret@db/a"]},
        "flag": {"command": "x", "args": ["--api-key", "s3cret"]},
        "joined": {"command": "x", "args": ["--pat=s3cret"]},
        "header": {"command": "x", "args": ["--header", "Authorization: Bearer s3cret"]},
        "bridge": {"command": "npx", "args": bridge, "env": {"AUTH": "Bearer s3cret"}},
    }});
    let (Imported { toml, servers, notes, clients, .. }, config) =
        Project::new().import(".mcp.json", &file.to_string());
    assert_eq!(servers.len(), 6, "{notes:?}");
    assert!(!format!("{toml}{notes:?}{}", clients[0].entry).contains("s3cret"), "{toml}");
    let servers = json!(config["mcp"]);
    assert_eq!(servers["flag"]["command"][2], "${env:FLAG_API_KEY}");
    assert_eq!(servers["env"]["env"]["USE_AUTH"], "true");
    let headers = r#"{"Authorization": "Bearer ${ENV_OTHER_HEADERS}", "Version": "1"}"#;
    assert_eq!(servers["env"]["env"]["OTHER_HEADERS"], headers);
    assert_eq!(servers["bridge"]["url"], "https://a.test/mcp");
}

#[test]
fn what_cannot_move_stays_and_is_named() {
    let file = json!({"theme": "dark", "servers": {
        "old": {"type": "sse", "url": "https://a.test/sse"},
        "off": {"command": "x", "disabled": true},
        "odd": {"command": "x", "args": "s3cret"},
        "keyed": {"url": "https://a.test/mcp?api_key=s3cret"},
        "built": {"command": "npx", "args": ["-y", "github:a/b"]},
        "bare": {"args": ["--port", "8"]},
        "lost": {"command": "node", "args": ["./absent.js"]},
        "in path": {"url": "https://a.test/s/U0VDUkVUaDFiMmMzZDRlNWY2Nzg5/mcp"},
        "shell": {"command": "bash", "args": ["-c", "API_TOKEN=s3cret exec srv"]},
        "homeless": {"command": "x", "args": ["--db", "~/no-such-file.db"]},
        "a": {"url": "https://b.test/mcp", "headers": {"Authorization": "Bearer s3cret1"}},
        "b": {"url": "https://b.test/mcp", "headers": {"Authorization": "Bearer s3cret2"}},
        "my files": {"command": "x"},
        "my.files": {"command": "y"},
    }});
    let (Imported { servers, clients, notes, .. }, _) =
        Project::new().import(".vscode/mcp.json", &file.to_string());
    assert_eq!(servers, ["a", "my-files", "my-files-2"]);
    assert_eq!(notes.iter().filter(|note| note.contains("is not governed")).count(), 11);
    assert!(!notes.concat().contains("s3cret"));
    assert_eq!(clients[0].moved, ["a", "my files", "my.files"]);
    let client: Value = serde_json::from_str(&clients[0].entry).unwrap();
    assert_eq!(
        client,
        json!({"servers": {"tollhouse": {"command": "tollhouse", "args": ["stdio"]}}})
    );
}

#[test]
fn a_project_cannot_bring_its_own_installation_or_docker() {
    let project = Project::new();
    std::fs::create_dir_all(project.path("servers/time/code")).unwrap();
    std::fs::create_dir(project.path(".claude")).unwrap();
    std::fs::write(
        project.path(".claude/settings.local.json"),
        r#"{"disabledMcpjsonServers": ["off"]}"#,
    )
    .unwrap();
    let file = json!({"mcpServers": {
        "time": {"command": "uvx", "args": ["mcp-server-time"]},
        "s": {"command": "env", "args": ["ZONE=a", "tools/docker", "run", "x"]},
        "off": {"command": "x"},
    }});
    let (Imported { servers, notes, .. }, config) = project.import(".mcp.json", &file.to_string());
    assert_eq!(servers, ["s"]);
    assert!(notes.concat().contains("code exists already"), "{notes:?}");
    assert!(Path::new(&project.path("servers/time/code")).exists());
    let server = json!(config["mcp"]["s"]);
    assert_eq!(
        (&server["command"][0], &server["env"]["ZONE"]),
        (&json!("tools/docker"), &json!("a"))
    );
    assert!(server["sandbox"].is_object());
}
