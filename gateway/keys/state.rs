//! The state folder: the root secret, and the store that it belongs to.

use std::fs::{self, DirBuilder, File};
use std::io::{self};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};

use super::mark::MARKS_FOLDER;
use super::{CHECK, Keys, Mark, Root};
use crate::store::{self, Schema, Store};

pub const ROOT_FILE: &str = "root.key";
/// Where a rotation keeps the new secret until the store has taken it.
pub const NEXT_ROOT_FILE: &str = "root.key.next";

#[derive(Clone)]
pub struct State {
    pub folder: PathBuf,
    pub store: Store,
    pub schema: Schema,
    pub keys: Arc<Keys>,
}

impl State {
    /// Opens the state for a gateway. It makes the folder, the store and the root secret on first
    /// use, and migrates an older store.
    pub async fn create(config: &store::Settings) -> Result<Self> {
        // Opening the embedded store would create it, in the way of a restore.
        if config.is_embedded() && !config.folder.join(store::SQLITE_FILE).exists() {
            require_unused(&config.folder)?;
        }
        Self::open(config, async |store| store.migrate().await).await
    }

    /// Opens state that a gateway has made, so that a wrong path never reads as an empty log.
    ///
    /// It does not migrate, which would lock out a gateway of the older release.
    pub async fn existing(config: &store::Settings) -> Result<Self> {
        require_files(config)?;
        Self::open(config, async |store| match store.schema().await? {
            Schema::Missing => bail!(
                help = "Restore it from a backup, or check `state` and `database` in the config.",
                "the database holds no store"
            ),
            Schema::Migrating => bail!(
                help = "Start the gateway, which finishes that.",
                "the store is partly migrated"
            ),
            Schema::Format1 | Schema::Current => Ok(()),
        })
        .await
    }

    /// Opens state for a command that needs more than the log: holds, accounts or freezes.
    pub async fn current(config: &store::Settings) -> Result<Self> {
        require_files(config)?;
        Self::open(config, async |store| match store.schema().await? {
            Schema::Format1 => bail!(
                help = "Use that release's command, or upgrade the gateway first.",
                "the store belongs to an older release of Tollhouse"
            ),
            Schema::Missing | Schema::Migrating | Schema::Current => store.migrate().await,
        })
        .await
    }

    /// The same for a command that may come before the first start.
    pub async fn current_or_new(config: &store::Settings) -> Result<Self> {
        match require_files(config) {
            Ok(()) => Self::current(config).await,
            Err(_) => Self::create(config).await,
        }
    }

    async fn open(
        config: &store::Settings,
        prepare: impl AsyncFnOnce(&Store) -> Result<()>,
    ) -> Result<Self> {
        let folder = config.folder.clone();
        // SQLite's migrations take no lock of their own, and the root secret is made once.
        let _lock = lock(&folder)
            .into_diagnostic()
            .wrap_err_with(|| format!("cannot use the state folder {}", folder.display()))?;
        let store = Store::open(config).await?;
        if store.schema().await? == Schema::Missing {
            require_unused(&folder)?;
        }
        prepare(&store).await?;
        let schema = store.schema().await?;
        let root = match read_root(&folder)? {
            Some(root) => root,
            None if store::keys::get(&store, CHECK).await?.is_none() => create_root(&folder)?,
            None => return Err(missing_root(&folder)),
        };
        let check = match store::keys::get(&store, CHECK).await? {
            Some(check) => check,
            None => store::keys::get_or_insert(&store, CHECK, root.wrap(CHECK, b"")?).await?,
        };
        let root = root.for_store(&check).map_or_else(|| finish_rotation(&folder, &check), Ok)?;
        let keys = Arc::new(Keys::new(root, folder.join(ROOT_FILE)));
        Ok(Self { folder, store, schema, keys })
    }

    /// The root secret alone, which needs no store once it exists.
    pub async fn root(config: &store::Settings) -> Result<Arc<Root>> {
        match read_root(&config.folder)? {
            Some(root) => Ok(Arc::new(root)),
            None => Ok(Self::create(config).await?.keys.root()),
        }
    }

    /// Keeps other commands from opening the state, until the result is dropped.
    pub fn lock(&self) -> io::Result<File> {
        lock(&self.folder)
    }
}

/// A rotation may have been cut short after the store took its secret.
fn finish_rotation(folder: &Path, check_value: &[u8]) -> Result<Root> {
    let (next, file) = (folder.join(NEXT_ROOT_FILE), folder.join(ROOT_FILE));
    let Some(root) = Root::read(&next)?.and_then(|root| root.for_store(check_value)) else {
        bail!(
            help = "Replicas share one, and `keys rotate` replaces it. A backup needs the one \
                    that was in use when it was made.",
            "{} is not this store's root secret",
            file.display()
        );
    };
    fs::rename(next, file).into_diagnostic()?;
    Ok(root)
}

/// An empty store would let frozen actors through, on tokens that the root secret still verifies.
fn require_unused(folder: &Path) -> Result<()> {
    if !Mark::all(folder).is_empty() {
        bail!(
            help = format!(
                "Restore it, or check `database` in the config. To start an empty store, with no \
                 freezes, labels or legal holds, delete {}.",
                folder.join(MARKS_FOLDER).display()
            ),
            "the store that {} was used with is gone",
            folder.display()
        );
    }
    Ok(())
}

fn require_files(config: &store::Settings) -> Result<()> {
    let folder = &config.folder;
    if read_root(folder)?.is_none() {
        return Err(missing_root(folder));
    }
    if config.is_embedded() && !folder.join(store::SQLITE_FILE).exists() {
        bail!(
            help = "Restore it from a backup, or check `state` and `database` in the config.",
            "there is no store in {}",
            folder.display()
        );
    }
    Ok(())
}

fn lock(folder: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let lock = File::open(folder)?;
    lock.lock()?;
    Ok(lock)
}

fn missing_root(folder: &Path) -> miette::Report {
    miette!(
        help = "A new gateway makes it at its first `tollhouse serve`. A store that is already in \
                use needs the one that it was made with: restore that file.",
        "there is no root secret at {}",
        folder.join(ROOT_FILE).display()
    )
}

fn read_root(folder: &Path) -> Result<Option<Root>> {
    Root::read(&folder.join(ROOT_FILE))
}

fn create_root(folder: &Path) -> Result<Root> {
    let root = Root::generate()?;
    // The folder often lies in a checkout, beside policies that belong in git.
    fs::write(folder.join(".gitignore"), "*\n").into_diagnostic()?;
    root.write(&folder.join(ROOT_FILE))?;
    Ok(root)
}
