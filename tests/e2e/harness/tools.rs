//! The real clients and servers that `tests/run` installs from `tests/tools/<set>/`.

use std::path::{Path, PathBuf};

use tokio::process::Command;

/// The folder that a set was installed in.
pub fn installed(set: &str) -> PathBuf {
    let all = std::env::var("TOLLHOUSE_TEST_TOOLS").expect("run the tests through tests/run");
    let folder = Path::new(&all).join(set);
    assert!(folder.exists(), "tests/run has not installed tests/tools/{set}");
    folder
}

/// A file of the checkout, such as a client's script.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A command that inherits only `PATH`, so that no proxy or CA setting of the machine reaches it.
pub fn clean(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("LANG", "C.UTF-8");
    command.kill_on_drop(true);
    command
}

/// Python, with the set's `requirements.txt`.
pub fn python(set: &str) -> Command {
    clean(installed(set).join("venv/bin/python"))
}

/// Node, able to `require` what the set's `package.json` lists.
pub fn node(set: &str) -> Command {
    let mut node = clean(installed("base").join("conda/bin/node"));
    node.env("NODE_PATH", installed(set).join("node_modules"));
    node
}
