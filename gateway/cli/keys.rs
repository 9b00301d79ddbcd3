//! `tollhouse keys`.

use std::path::{Path, PathBuf};

use miette::{IntoDiagnostic, Result, bail, miette};

use super::output::print;
use super::own_log::with_log;
use crate::app::Config;
use crate::approval::Voter;
use crate::audit::{erase, rotation};
use crate::keys::{NEXT_ROOT_FILE, ROOT_CHECK_INTERVAL, ROOT_FILE, Root, State};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replace the root secret. All that is stored still opens, and the old secret's tokens stop
    Rotate {
        /// Take the new secret, 64 hex digits, from this file [default: make one]
        #[arg(long, value_name = "FILE")]
        new_key: Option<PathBuf>,
    },
}

pub async fn run(config: &Path, Command::Rotate { new_key }: Command) -> Result<()> {
    let config = Config::load(config)?;
    let state = State::current(&config.store()).await?;
    let lock = state.lock().into_diagnostic()?;
    // Another rotation may have ended while this one waited for the lock.
    state.keys.refresh(&state.store).await?;
    let old = state.keys.root();
    let file = state.folder.join(ROOT_FILE);
    // A link, or a mounted file, is managed elsewhere.
    let can_replace = !file.is_symlink() && old.write(&file).is_ok();
    let new = match &new_key {
        Some(path) => Root::read(path)?.ok_or_else(|| miette!("there is no {}", path.display()))?,
        None if can_replace => Root::generate()?,
        None => bail!(
            help = "Make a secret with `openssl rand -hex 32`, keep it safe, and name it with --new-key.",
            "{} cannot be replaced from here, so a new secret would be lost",
            file.display()
        ),
    };
    let next = state.folder.join(NEXT_ROOT_FILE);
    let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
    let retired = state.folder.join(format!("{ROOT_FILE}.until-{time}"));
    if can_replace {
        old.write(&retired)?;
        new.write(&next)?;
    }
    let public = with_log(&config, &state, async |log| {
        let public = rotation::replace_root(log, new, &Voter::host().name).await?;
        if can_replace {
            std::fs::rename(&next, &file).into_diagnostic()?;
        }
        Ok(public)
    });
    let public = public.await;
    // A failed commit may have landed all the same, so only the store can say what is left over.
    if public.is_err() && can_replace && old.is_in_use_by(&state.store).await.unwrap_or(false) {
        let _ = [retired.as_path(), &next].map(std::fs::remove_file);
    }
    let public = public?;
    drop(lock);
    // By then every gateway has noticed.
    tokio::time::sleep(ROOT_CHECK_INTERVAL * 2).await;
    print(
        "The root secret is replaced. Issue new tokens in place of those from `tollhouse token`.",
    );
    print(format_args!("Give auditors the key that now signs checkpoints and bundles: {public}"));
    if can_replace {
        print(format_args!("Copy {} to every other replica, and back it up.", file.display()));
        let retired = retired.display();
        print(format_args!(
            "Earlier backups open only with {retired}. Keep it elsewhere for as long as those."
        ));
    } else {
        print(format_args!("Put the new secret in {} on every replica.", file.display()));
    }
    erase::scrub(&state.store).await.map_err(|error| {
        miette!(help = "The next `audit erase` or rotation removes them.", "{error}")
    })
}
