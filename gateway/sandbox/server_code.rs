//! Keeps a sandbox from changing the code that MCP servers run.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use miette::{Result, bail};

use super::{Grants, Mount, Occupant, Plan, ServerProgram, Settings, program};

/// This binary and the MCP servers' programs. It fails if locking them would not be enough.
pub(super) fn gateways_code(
    config: &Settings,
    plan: &Plan,
    writable: &[PathBuf],
) -> Result<Vec<PathBuf>> {
    let mut code = Vec::from_iter(std::env::current_exe());
    for server in &config.servers {
        let command: Vec<_> = server.command.iter().map(OsString::from).collect();
        check_code(config, server, &command, plan.occupant, writable)?;
        code.extend(program::installations(&command, &server.folder, |_| false));
        if !command.is_empty() {
            // A program or an interpreter planted on the PATH would run in its place.
            let path = std::env::var_os("PATH").unwrap_or_default();
            code.extend(std::env::split_paths(&path).map(|folder| server.folder.join(folder)));
        }
    }
    Ok(code)
}

/// Code that this sandbox writes must not run with more than this sandbox has.
fn check_code(
    config: &Settings,
    server: &ServerProgram,
    command: &[OsString],
    occupant: Occupant,
    writable: &[PathBuf],
) -> Result<()> {
    let ServerProgram { name, folder, code_folders, has_secrets, grants, .. } = server;
    let real = |mount: &Mount| mount.resolve(&config.file).canonicalize().ok();
    let mounts = grants.iter().flat_map(|grants| grants.read.iter().chain(&grants.write));
    let mounts = Vec::from_iter(mounts.filter_map(real));
    let is_writable = |path: &Path| writable.iter().any(|it| path.starts_with(it));
    let has_more = |grants: &Grants| {
        *has_secrets || !grants.hosts.is_empty() || mounts.iter().any(|it| !is_writable(it))
    };
    // A confined server sees only what it is granted.
    let is_seen = |path: &Path| grants.is_none() || mounts.iter().any(|it| path.starts_with(it));
    // A script imports from the folders below it too. A server's own folder for data is often there.
    let has_modules_in = |root: &Path, below: &Path| {
        let is_project = root.components().count() > 2
            && !std::env::home_dir().is_some_and(|home| home.starts_with(root));
        is_project
            && !matches!(occupant, Occupant::Server)
            && below.starts_with(root)
            && program::has_scripts(below)
    };
    let is_loaded = |root: &Path| {
        let is_shared = |path: &Path| is_writable(path) && is_seen(path);
        is_shared(root)
            || writable.iter().chain(&mounts).any(|it| is_shared(it) && has_modules_in(root, it))
    };
    let loads = || {
        let roots = program::code_folders(command, folder);
        let roots = roots.iter().chain(code_folders);
        roots.map(|it| it.canonicalize().unwrap_or(it.clone())).any(|root| is_loaded(&root))
    };
    match grants {
        None if loads() => bail!(
            help = "Give that server a `sandbox`, or keep it and the config outside the sandbox's writable folders.",
            "the MCP server {name} runs unconfined, and could load code that the sandbox writes"
        ),
        Some(grants) if has_more(grants) && loads() => bail!(
            help = "Install that server outside the sandbox's writable folders, and start it from outside them (`cwd`).",
            "the MCP server {name} has secrets or grants, and could load code that the sandbox writes"
        ),
        _ => Ok(()),
    }
}
