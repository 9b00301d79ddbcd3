//! The state folder: the root secret, and the store that it belongs to.

use std::fs::{self, DirBuilder, File};
use std::io::{self};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;

use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};

use super::mark::MARKS_FOLDER;
use super::{Keys, Mark};
use crate::base::files::write_private;
use crate::store::{self, Schema, Store};

pub const ROOT_FILE: &str = "root.key";
/// A stored value that only the right root secret unwraps.
const CANARY: &str = "root-check";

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
        if config.database()?.is_none() && !config.folder.join(store::SQLITE_FILE).exists() {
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
            Schema::Older | Schema::Current => Ok(()),
        })
        .await
    }

    /// Opens state for a command that needs more than the log: holds, accounts or freezes.
    pub async fn current(config: &store::Settings) -> Result<Self> {
        require_files(config)?;
        Self::open(config, async |store| match store.schema().await? {
            Schema::Older => bail!(
                help = "Use that release's command, or upgrade the gateway first.",
                "the store belongs to an older release of Tollhouse"
            ),
            Schema::Missing | Schema::Current => store.migrate().await,
        })
        .await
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
        let keys = match read_root(&folder)? {
            Some(keys) => keys,
            None if store::keys::get(&store, CANARY).await?.is_none() => create_root(&folder)?,
            None => return Err(missing_root(&folder)),
        };
        let canary = match store::keys::get(&store, CANARY).await? {
            Some(canary) => canary,
            None => store::keys::get_or_insert(&store, CANARY, keys.wrap(CANARY, b"")?).await?,
        };
        if keys.unwrap(CANARY, canary).is_err() {
            bail!(
                help = "Put back the root.key that this store was made with. Replicas share one.",
                "{} is not this store's root secret",
                folder.join(ROOT_FILE).display()
            );
        }
        Ok(Self { folder, store, schema, keys: Arc::new(keys) })
    }

    /// The root secret alone, which needs no store once it exists.
    pub async fn keys(config: &store::Settings) -> Result<Arc<Keys>> {
        match read_root(&config.folder)? {
            Some(keys) => Ok(Arc::new(keys)),
            None => Ok(Self::create(config).await?.keys),
        }
    }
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
    if config.database()?.is_none() && !folder.join(store::SQLITE_FILE).exists() {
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

fn read_root(folder: &Path) -> Result<Option<Keys>> {
    let path = folder.join(ROOT_FILE);
    let text = match fs::read_to_string(&path) {
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => bail!("cannot read {}: {error}", path.display()),
    };
    let mut root = [0; 32];
    hex::decode_to_slice(text.trim(), &mut root).map_err(|_| {
        miette!(help = "Restore it from a backup.", "{} is not 64 hex digits", path.display())
    })?;
    Ok(Some(Keys::new(&root)?))
}

fn create_root(folder: &Path) -> Result<Keys> {
    let root = crate::base::random::random();
    // The folder often lies in a checkout, beside policies that belong in git.
    fs::write(folder.join(".gitignore"), "*\n")
        .and_then(|()| {
            write_private(&folder.join(ROOT_FILE), format!("{}\n", hex::encode(root)).as_bytes())
        })
        .into_diagnostic()
        .wrap_err("cannot write the root secret")?;
    Ok(Keys::new(&root)?)
}
