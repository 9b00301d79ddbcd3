//! Ways into the host that lie beside the network: descriptors, mounts and sockets.

use std::os::unix::net::UnixListener;

use tempfile::TempDir;

use super::process::Run;
use super::{NO, command_in, inside, inside_of, outside};
use crate::harness::{Gate, Setup, run};

const BINARY: &str = env!("CARGO_BIN_EXE_tollhouse");

#[tokio::test]
async fn only_the_standard_descriptors_go_in() {
    let opening = r#"exec "$0" "$@" 3<.tollhouse 7<.tollhouse/root.key 200</"#;
    let mut gate = Gate::new().start().await;
    gate.stop().await;
    let setup = gate.replica().launched_by(&["bash", "-c", opening, BINARY]);
    let script = "ls /proc/$$/fd; ls -l /proc/1/fd/ 2>&1 | grep -e .tollhouse -e '-> /$' || :";
    assert_eq!(inside(&setup, script).await.ok(), "0\n1\n2\n");

    let setup = gate.replica().launched_by(&["sh", "-c", r#"exec "$0" "$@" </"#, BINARY]);
    assert!(inside(&setup, "touch ran").await.failed().contains("is a folder"));
    assert!(!setup.path("ran").exists());
}

/// A gateway whose user's home is `home`, in a folder of its own.
fn with_home(home: &TempDir, files: &[&str]) -> Setup {
    for file in files.iter().map(|file| home.path().join(file)) {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, "#!/bin/sh\neval \"$1\"\n").unwrap();
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        std::fs::set_permissions(file, mode).unwrap();
    }
    Gate::new().env("HOME", home.path().to_str().unwrap())
}

#[tokio::test]
async fn a_toolchain_comes_without_its_credentials_and_a_program_without_its_prefix() {
    let secrets = [
        ".cargo/credentials.toml",
        ".local/share/keyrings/login",
        ".local/share/uv/credentials/credentials.toml",
        ".local/share/uv/tools/x/uv-receipt.toml",
        ".nvm/versions/node/v20/etc/npmrc",
        ".ssh/id",
    ];
    let programs =
        [".cargo/bin/cargo", ".nvm/versions/node/v20/bin/node", "bin/own", ".local/bin/own"];
    let marks = ["pyvenv.cfg", ".local/include/node/node.h"];
    let home = TempDir::new().unwrap();
    let gate = with_home(&home, &[&secrets[..], &programs, &marks].concat()).start().await;
    let (secrets, tools) = (secrets.join(" "), programs[..2].join(" "));
    let script = format!(
        "{NO}; cd; for file in {secrets}; do no \"cat $file\"; done; ls {tools} > /dev/null; echo fine"
    );
    for program in ["bin/own", ".local/bin/own"].map(|it| home.path().join(it)) {
        let mut command = gate.command(&["run", "--agent", "coder", "--"]);
        assert_eq!(run(command.arg(program).arg(&script)).await.ok(), "fine\n");
    }
    assert_eq!(
        gate.cli(&["run", "--agent", "coder", "--", "/bin/sh", "-c", "echo 1"]).await.ok(),
        "1\n"
    );
}

const CONNECT: &str = "/usr/bin/python3 -c \"import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])\"";

#[tokio::test]
async fn a_socket_of_the_host_is_closed_unless_a_grant_names_it() {
    for nested in [false, true] {
        let setup = Gate::new().file("app/deep/file", "").file("shared/file", "");
        let sockets = ["app/deep/daemon", "shared/daemon", "granted"]
            .map(|path| UnixListener::bind(setup.path(path)).unwrap());
        let agent = format!(
            "agent.coder = {{ read = ['shared', 'granted'], nested_sandboxes = {nested} }}"
        );
        let gate = setup.config(&agent).start().await;
        let script = format!(
            "{NO}; no '{CONNECT} deep/daemon'; no '{CONNECT} ../shared/daemon'; {CONNECT} ../granted
             /usr/bin/python3 -c \"import socket as s; a = s.socket(s.AF_UNIX); a.bind('/tmp/own'); a.listen(); s.socket(s.AF_UNIX).connect('/tmp/own')\""
        );
        inside_of(&gate, "app", &script).await.ok();
        let reached = sockets.map(|it| it.set_nonblocking(true).and_then(|()| it.accept()).is_ok());
        assert_eq!(reached, [false, false, true]);
    }
}

#[tokio::test]
async fn an_agent_can_be_let_make_sandboxes_of_its_own() {
    let gate = Gate::new().config("agent.coder.nested_sandboxes = true").start().await;
    let script = format!(
        "{NO}; unshare -Um --map-user=1 --keep-caps mount -t tmpfs none /tmp
         no 'unshare -Um --map-user=1 --keep-caps umount .tollhouse'"
    );
    // Root cannot map itself without a capability that the sandbox lacks.
    let (setup, _binary) = super::as_ordinary_user(gate.replica()).await;
    drop(gate);
    inside(&setup, &script).await.ok();
}

#[tokio::test]
async fn a_secret_that_is_replaced_during_a_run_is_never_there() {
    let credential =
        "[[credential]]\nhost = 'a.test'\nheader = 'x-key'\nvalue = '${file:shared/key}'";
    let setup = Gate::new().file("app/file", "").file("shared/notes", "notes");
    let setup = setup.file("shared/key", "the-first-credential").config(credential);
    let gate = setup.config("agent.coder.read = ['shared']").start().await;
    let script = "echo ready; until [ -e stop ]; do cat ../shared/key 2>/dev/null || :; done; cat ../shared/notes";
    let run = Run::of(command_in(&gate, "app", script)).await;
    outside(&gate, "for n in $(seq 50); do echo credential-number-$n > new; mv new shared/key; done; touch app/stop").await;
    assert_eq!(run.end().await.ok(), "notes\n");

    let said = inside_of(&gate, "shared", "touch ran").await.failed();
    assert!(said.contains("holds a secret") && !gate.path("shared/ran").exists(), "{said}");
}
