//! The packages, the systemd unit and the Compose file.

use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use super::tool;
use crate::harness::{Gate, Setup, run, tools};

async fn package(format: &str, folder: &Path) -> String {
    let mut package = tools::clean(tools::source("deploy/package"));
    package.env("TOLLHOUSE_BIN", env!("CARGO_BIN_EXE_tollhouse"));
    package.env("DPKG_DEB_COMPRESSOR_TYPE", "none").env("GZIP", "-1");
    run(package.arg(format).arg(folder)).await.ok().trim().to_owned()
}

/// Starts a gateway from a shipped config, with only its state, store and addresses moved.
async fn start_from(setup: Setup, config: &Path) -> Gate {
    let mut config: toml::Table = std::fs::read_to_string(config).unwrap().parse().unwrap();
    assert_eq!(config.remove("state").unwrap().as_str(), Some("/var/lib/tollhouse"));
    config.retain(|key, _| !["database", "listen"].contains(&key));
    setup.config(&config.to_string()).start().await
}

#[tokio::test]
async fn the_debian_package_holds_a_service_that_systemd_accepts() {
    let folder = TempDir::new().unwrap();
    let (deb, root) = (package("deb", folder.path()).await, folder.path().join("root"));
    run(tools::clean("dpkg-deb").args(["--raw-extract", &deb]).arg(&root)).await.ok();
    let read = |path| std::fs::read_to_string(root.join(path)).unwrap();

    assert!(read("DEBIAN/conffiles").contains("/etc/tollhouse/tollhouse.toml\n"));
    for script in [
        "usr/share/bash-completion/completions/tollhouse",
        "usr/share/zsh/vendor-completions/_tollhouse",
        "usr/share/fish/vendor_completions.d/tollhouse.fish",
    ] {
        assert!(read(script).contains("sidecar"), "{script}");
    }
    assert!(read("usr/share/tollhouse/apparmor/tollhouse").contains("userns,"));
    let unit = root.join("tollhouse.service");
    let installed = format!("={}/usr/bin/", root.display());
    let text = read("usr/lib/systemd/system/tollhouse.service").replace("=/usr/bin/", &installed);
    std::fs::write(&unit, text).unwrap();
    let analyze =
        async |args: &[&str]| run(tools::clean("systemd-analyze").args(args).arg(&unit)).await;
    let verified = analyze(&["verify", "--recursive-errors=no"]).await;
    assert_eq!(verified.stderr, "");
    verified.ok();
    analyze(&["security", "--offline=true", "--threshold=35"]).await.ok();

    let setup = Gate::new().policy(&read("etc/tollhouse/policies/starter.cedar"));
    start_from(setup, &root.join("etc/tollhouse/tollhouse.toml")).await;
}

#[tokio::test]
async fn the_tarball_runs_and_completes_where_it_is_unpacked() {
    let folder = TempDir::new().unwrap();
    let tarball = package("tar", folder.path()).await;
    let script = r#"tar -xf "$1" --strip-components=1
        bin/tollhouse --version
        source share/bash-completion/completions/tollhouse
        COMP_WORDS=(tollhouse side) COMP_CWORD=1
        _tollhouse tollhouse side tollhouse
        echo "${COMPREPLY[@]}""#;
    let mut bash = tools::clean("bash");
    let said = run(bash.args(["-ec", script, "-", &tarball]).current_dir(&folder)).await.ok();
    assert_eq!(said, format!("tollhouse {}\nsidecar\n", env!("CARGO_PKG_VERSION")));
}

#[tokio::test]
async fn the_compose_file_is_valid_and_has_no_default_password() {
    let config = async |password| {
        let mut compose = tool("docker-compose");
        compose.current_dir(tools::source("deploy/compose")).env("POSTGRES_PASSWORD", password);
        run(compose.args(["config", "--format=json"])).await
    };
    assert!(config("").await.failed().contains("POSTGRES_PASSWORD"));

    let project: Value = serde_json::from_str(&config("0123").await.ok()).unwrap();
    let ports = project["services"]["tollhouse"]["ports"].as_array().unwrap();
    assert!(ports.iter().all(|port| port["host_ip"] == "127.0.0.1"), "{ports:?}");
    assert_eq!(project["networks"]["agents"]["internal"], true);
    start_from(Gate::new(), &tools::source("deploy/compose/tollhouse.toml")).await;
}
