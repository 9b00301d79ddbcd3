//! AgentBound manifests: the most that a server's author says it needs.

use std::collections::BTreeSet;
use std::path::Path;

use miette::{Result, bail, miette};
use serde::Deserialize;

use super::{Grants, Need};

const PERMISSIONS: [&str; 18] = [
    "filesystem.read",
    "filesystem.write",
    "filesystem.delete",
    "system.env.read",
    "system.env.write",
    "system.exec",
    "system.process",
    "network.client",
    "network.server",
    "network.bluetooth",
    "peripheral.camera",
    "peripheral.microphone",
    "peripheral.speaker",
    "peripheral.screen.capture",
    "location",
    "notifications.post",
    "clipboard.read",
    "clipboard.write",
];

/// The published shapes differ in the list's name, and in keys that only describe the package.
#[derive(Deserialize)]
struct Manifest {
    #[serde(alias = "capabilities")]
    permissions: BTreeSet<String>,
}

/// Fails if the grants go beyond the manifest. `variables` are from the server's `env` table.
pub(super) fn check(path: &Path, grants: &Grants, variables: &super::Variables) -> Result<()> {
    let file = path.display();
    let text =
        std::fs::read_to_string(path).map_err(|error| miette!("cannot read {file}: {error}"))?;
    let manifest: Manifest = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| miette!("{file} is not an AgentBound manifest: {error}"))?;
    for permission in &manifest.permissions {
        if !permission.strip_prefix("mcp.ac.").is_some_and(|name| PERMISSIONS.contains(&name)) {
            bail!(
                "{file} lists {permission:?}, which is not one of mcp.ac.{{{}}}",
                PERMISSIONS.join(",")
            );
        }
    }
    let needed = [
        ("read", !grants.read.is_empty(), "filesystem.read"),
        ("write", !grants.write.is_empty(), "filesystem.write"),
        ("env", !grants.env.is_empty() || !variables.is_empty(), "system.env.read"),
        ("hosts", !grants.hosts.is_empty(), "network.client"),
    ];
    for (key, granted, permission) in needed {
        if granted && !manifest.permissions.contains(&format!("mcp.ac.{permission}")) {
            bail!("the grant `{key}` goes beyond {file}, which does not list mcp.ac.{permission}");
        }
    }
    Ok(())
}

/// The manifest that allows just these grants.
pub fn draft<'a>(
    server: &str,
    needs: impl Iterator<Item = &'a Need>,
    reads_variables: bool,
    runs_programs: bool,
) -> String {
    let mut names = BTreeSet::from_iter(needs.flat_map(|need| match need {
        Need::Read(_) => &["filesystem.read"][..],
        Need::Write(_) => &["filesystem.read", "filesystem.write", "filesystem.delete"],
        Need::Host(_) => &["network.client"],
    }));
    names.extend(reads_variables.then_some(&"system.env.read"));
    names.extend(runs_programs.then_some(&"system.exec"));
    let permissions = Vec::from_iter(names.into_iter().map(|name| format!("mcp.ac.{name}")));
    let description = format!("What the MCP server {server} needs");
    format!("{:#}\n", serde_json::json!({"description": description, "permissions": permissions}))
}
