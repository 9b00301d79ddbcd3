//! `tollhouse audit backup` and `restore`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use miette::{IntoDiagnostic, Result, WrapErr, bail};
use tempfile::{NamedTempFile, TempDir};

use super::Deployment;
use crate::app::Config;
use crate::audit::rollback;
use crate::cli::output::print;
use crate::keys::State;
use crate::model::Entry;
use crate::store::{self, Dialect, SQLITE_FILE};

pub async fn backup(deployment: &Deployment, file: &Path) -> Result<()> {
    if deployment.state.store.dialect() == Dialect::Postgres {
        bail!(help = "Use pg_dump, as docs/audit.md shows.", "this copies only the embedded store");
    }
    let file = std::path::absolute(file).into_diagnostic()?;
    if file.exists() {
        bail!(help = "Name a new file.", "{} already exists", file.display());
    }
    let unwritable = || format!("cannot write {}", file.display());
    let folder = file.parent().unwrap_or(&file);
    let draft = TempDir::new_in(folder).into_diagnostic().wrap_err_with(unwritable)?;
    deployment
        .with_log(async |log, by| Ok(log.append(Entry::admin("backup", Some(by), None)).await?))
        .await?;
    store::log::copy_into(&deployment.state.store, deployment.state.schema, draft.path()).await?;
    let copy = draft.path().join(SQLITE_FILE);
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o600))
        .and_then(|()| File::open(&copy)?.sync_all())
        .and_then(|()| fs::rename(&copy, &file))
        .and_then(|()| File::open(folder)?.sync_all())
        .into_diagnostic()
        .wrap_err_with(unwritable)?;
    let root = deployment.config.state().join(crate::keys::ROOT_FILE);
    print(format_args!("Wrote {}.", file.display()));
    print(format_args!("It cannot be used without {}: keep that apart from it.", root.display()));
    Ok(())
}

pub async fn restore(config: &Path, file: Option<&Path>) -> Result<()> {
    let Deployment { config, .. } = match file {
        Some(file) => restore_file(config, file).await?,
        None => Deployment::open(config).await?,
    };
    // The backup may be an older release's, which this migrates.
    let deployment = Deployment { state: State::create(&config.store()).await?, config };
    let voided =
        deployment.with_log(async |log, by| Ok(rollback::declare_restore(log, by).await?)).await?;
    print(format_args!("The store is restored. Open holds voided: {voided}."));
    print(rollback::THAW);
    print(rollback::CONFIRM);
    Ok(())
}

async fn restore_file(config_file: &Path, file: &Path) -> Result<Deployment> {
    let config = Config::load(config_file)?;
    if !config.store().is_embedded() {
        bail!(
            help = "Restore with pg_restore, and then run this command with no file.",
            "a file can be put back only as the embedded store"
        );
    }
    let folder = config.state();
    let files = ["", "-wal", "-shm"].map(|suffix| folder.join(format!("{SQLITE_FILE}{suffix}")));
    if let Some(present) = files.iter().find(|file| file.exists()) {
        bail!(
            help = format!("Stop the gateway, and move the {SQLITE_FILE}* files away first."),
            "{} is in the way",
            present.display()
        );
    }
    let copy = || {
        let mut copy = NamedTempFile::new_in(&folder)?;
        io::copy(&mut File::open(file)?, &mut copy)?;
        copy.as_file().sync_all()?;
        io::Result::Ok(copy.persist_noclobber(folder.join(SQLITE_FILE))?)
    };
    copy().into_diagnostic().wrap_err_with(|| {
        format!(
            "cannot copy {} into {}, which must hold its root.key",
            file.display(),
            folder.display()
        )
    })?;
    Deployment::open(config_file)
        .await
        .inspect_err(|_| files.iter().for_each(|f| drop(fs::remove_file(f))))
        .wrap_err_with(|| format!("{} is not a backup of this store", file.display()))
}
