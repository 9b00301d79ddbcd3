//! The names of what shells, editors, agents and git's hook managers run on opening a folder.

use std::ffi::OsStr;
use std::path::Path;

const PROTECTED: [&str; 37] = [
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
    ".tollhouse",
    ".windsurf",
    "opencode.json",
    "opencode.jsonc",
    // Hook managers.
    ".husky",
    ".lefthook.yml",
    ".pre-commit-config.yaml",
    "lefthook.yml",
];

/// In a repository's own folder.
pub const GIT_CONFIGS: [&str; 2] = ["config", "config.worktree"];
pub const GIT_CONTROLS: [&str; 4] = ["config", "config.worktree", "commondir", "hooks"];

pub fn is_protected(name: &OsStr) -> bool {
    PROTECTED.iter().any(|protected| name.eq_ignore_ascii_case(protected))
        || Path::new(name).extension().is_some_and(|ending| ending == "code-workspace")
}

/// By its path alone, which cannot show whether a folder is a repository's.
pub fn may_be_protected(path: &Path) -> bool {
    path.iter().any(|name| name == "hooks" || is_protected(name))
        || path.ends_with(".git")
        || GIT_CONTROLS.iter().any(|name| path.ends_with(name))
}
