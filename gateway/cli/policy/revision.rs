//! The rules as they were at a git revision.

use std::path::Path;
use std::process::Command;

use miette::{IntoDiagnostic, Result, bail, ensure, miette};

use crate::app::Config;
use crate::base::text;
use crate::policy::Snapshot;

fn git(folder: &Path, args: &[&str]) -> Result<Vec<u8>> {
    let ran = Command::new("git").current_dir(folder).args(args).output();
    let ran = ran.map_err(|error| miette!("cannot run git: {error}"))?;
    ensure!(
        ran.status.success(),
        "git says: {}",
        text::line(String::from_utf8_lossy(&ran.stderr).trim())
    );
    Ok(ran.stdout)
}

fn git_line(folder: &Path, args: &[&str]) -> Result<String> {
    Ok(String::from_utf8(git(folder, args)?).into_diagnostic()?.trim().into())
}

/// `name` is `REVISION` or `REVISION:FOLDER`. The config's effects and packs are those of then too.
pub fn snapshot(today: &Config, name: &str) -> Result<(Snapshot, Option<Config>)> {
    let here = today.file.folder();
    let (revision, folder) =
        name.split_once(':').map_or((name, None), |(it, folder)| (it, Some(folder)));
    let commit = git_line(
        here,
        &["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")],
    )
    .map_err(|error| {
        miette!(help = error.to_string(), "{name:?} is neither a folder nor a git revision")
    })?;
    let file = today.file.path();
    let name_there = format!("{commit}:./{}", file.file_name().unwrap_or_default().display());
    let then = git(here, &["cat-file", "blob", &name_there]).ok();
    let then = then
        .map(|text| Config::parse(file.into(), String::from_utf8(text).into_diagnostic()?))
        .transpose()?;
    let config = then.as_ref().unwrap_or(today);
    let folder = match folder {
        Some(folder) => folder.to_owned(),
        None => {
            let policies = config.policies();
            let Ok(relative) = policies.strip_prefix(here) else {
                bail!(
                    help = "Write REVISION:FOLDER.",
                    "{} is not below the config",
                    policies.display()
                );
            };
            format!("./{}", relative.display())
        }
    };
    let copy = tempfile::tempdir().into_diagnostic()?;
    let listing = match git_line(here, &["rev-parse", "--verify", &format!("{commit}:{folder}")]) {
        Ok(tree) => git_line(here, &["ls-tree", "-r", "-z", "--full-tree", &tree])?,
        // Before the first rules were committed, there were none.
        Err(_) if then.is_none() && !name.contains(':') && today.policies().is_dir() => {
            String::new()
        }
        Err(_) => bail!(
            help = "Run it beside the config, or write REVISION:FOLDER.",
            "{revision} has no folder {folder}"
        ),
    };
    for (about, path) in listing.split('\0').filter_map(|entry| entry.split_once('\t')) {
        // Hidden files are not read, and that leaves out any `..` too.
        if path.split('/').any(|name| name.is_empty() || name.starts_with('.')) {
            continue;
        }
        let Some(object) = about.strip_prefix("100").and_then(|it| it.rsplit(' ').next()) else {
            let help = "Check the revision out, and give its folder.";
            bail!(help = help, "{} is a link or a submodule", text::line(path));
        };
        let (file, content) = (copy.path().join(path), git(here, &["cat-file", "blob", object])?);
        std::fs::create_dir_all(file.parent().unwrap_or(copy.path()))
            .and_then(|()| std::fs::write(&file, content))
            .into_diagnostic()?;
    }
    Ok((config.snapshot(copy.path())?, then))
}
