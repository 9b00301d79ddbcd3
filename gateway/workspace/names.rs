//! The names of what shells, editors, agents and git's hook managers run on opening a folder.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

const PROTECTED: [&str; 34] = [
    // Shells.
    ".autoenv",
    ".autoenv.zsh",
    ".direnv",
    ".envrc",
    ".mise",
    ".mise.local.toml",
    ".mise.toml",
    "mise.local.toml",
    "mise.toml",
    // Editors.
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".exrc",
    ".helix",
    ".idea",
    ".lazy.lua",
    ".nvim.lua",
    ".nvimrc",
    ".vscode",
    ".zed",
    // Agents.
    ".aider.conf.yml",
    ".claude",
    ".codex",
    ".continue",
    ".cursor",
    ".gemini",
    ".kiro",
    ".mcp.json",
    ".opencode",
    ".windsurf",
    "opencode.json",
    "opencode.jsonc",
    // Hook managers.
    ".husky",
    ".pre-commit-config.yaml",
];

/// With or without a dot before it, and with any ending after it.
const LEFTHOOK: [&str; 2] = ["lefthook", "lefthook-local"];
const ENDINGS: [&str; 2] = [".config/mise", ".config/mise.toml"];
/// A gateway's state, by its usual name.
pub const STATE: &str = ".tollhouse";

/// In a repository's own folder.
pub const GIT_CONFIGS: [&str; 2] = ["config", "config.worktree"];
pub const GIT_CONTROLS: [&str; 4] = ["config", "config.worktree", "commondir", "hooks"];

pub fn is_protected(name: &OsStr) -> bool {
    let parts = name.to_str().and_then(|name| name.trim_start_matches('.').rsplit_once('.'));
    PROTECTED.iter().chain([&STATE]).any(|protected| name.eq_ignore_ascii_case(protected))
        || parts.is_some_and(|(stem, ending)| {
            LEFTHOOK.contains(&stem) && ["yml", "yaml", "toml", "json"].contains(&ending)
        })
        || Path::new(name).extension().is_some_and(|ending| ending == "code-workspace")
}

/// Paths that are protected at any depth, besides those that git's settings name.
pub fn endings() -> impl Iterator<Item = PathBuf> {
    ENDINGS.into_iter().map(PathBuf::from)
}

/// By its path alone, which cannot show whether a folder is a repository's.
pub fn may_be_protected(path: &Path) -> bool {
    path.iter().any(|name| name == "hooks" || is_protected(name))
        || path.ends_with(".git")
        || GIT_CONTROLS.iter().any(|name| path.ends_with(name))
}
