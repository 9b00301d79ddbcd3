//! Profiles: what a coding agent needs in order to start in a sandbox, as data.

mod rules;
mod settings;
mod sign_in;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use include_dir::{Dir, include_dir};
use miette::{IntoDiagnostic, Result, WrapErr, ensure, miette};
use serde::Deserialize;

use crate::base::config::{FileError, Name};
use crate::model::Host;
pub use settings::Applied;
pub use sign_in::{Found, SignIn};

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/gateway/profile/builtin");
/// In the user's own config folder, which neither a clone nor a sandbox can write to.
const OWN_FOLDER: &str = "agents";

/// By their path in the home folder: text, or a table that is written as JSON or TOML.
type Files = BTreeMap<HomePath, serde_json::Value>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub packs: Vec<String>,
    /// Hosts that it may read from, beyond those of its packs.
    #[serde(default)]
    hosts: Vec<Host>,
    #[serde(default)]
    prompts: Vec<rules::Prompts>,
    /// Folders that last from one run to the next.
    #[serde(default)]
    pub keep: Vec<HomePath>,
    /// What is deleted from those at each start.
    #[serde(default)]
    pub remove: Vec<HomePath>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    files: Files,
    #[serde(default)]
    mcp_files: Files,
    #[serde(default)]
    pub sign_in: Vec<SignIn>,
    /// Otherwise only the first that is at hand is used.
    #[serde(default)]
    pub every_sign_in: bool,
    #[serde(default)]
    pub varies: Varies,
}

/// What differs from one start to the next, which a playback looks past.
#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Varies {
    /// One that ends in `-` is a prefix.
    pub headers: Vec<String>,
    /// Of a prompt, such as `input[].id`.
    pub fields: Vec<String>,
    /// Regular expressions for a prompt's text.
    pub text: Vec<String>,
}

/// A path that stays inside the home folder.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct HomePath(pub PathBuf);

impl TryFrom<String> for HomePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = PathBuf::from(text.strip_prefix("~/").unwrap_or(&text));
        let is_inside = path.components().all(|step| matches!(step, Component::Normal(_)));
        match is_inside && path.file_name().is_some() {
            true => Ok(Self(path.components().collect())),
            false => Err(format!(
                "{text:?} is not a path inside the home folder, such as \".agent/history\""
            )),
        }
    }
}

impl Profile {
    /// A user's own file takes the place of a built-in one.
    pub fn load(name: &str, config_folder: &Path) -> Result<Self> {
        let folder = config_folder.join(OWN_FOLDER);
        let file = folder.join(format!("{name}.toml"));
        let built_in = BUILT_IN.get_file(format!("{name}.toml")).and_then(|it| it.contents_utf8());
        let text = match built_in {
            _ if Name::try_from(name.to_owned()).is_ok() && file.exists() => {
                std::fs::read_to_string(&file)
                    .into_diagnostic()
                    .wrap_err_with(|| format!("cannot read {}", file.display()))?
            }
            Some(text) => text.into(),
            None => return Err(unknown(name, &folder)),
        };
        let profile = Self::parse(&file.to_string_lossy(), &text)?;
        ensure!(!profile.command.is_empty(), "{} names no `command`", file.display());
        for HomePath(path) in &profile.remove {
            ensure!(
                profile
                    .keep
                    .iter()
                    .any(|kept| path.parent().is_some_and(|it| it.starts_with(&kept.0))),
                "{}: `remove` names {}, which is in no folder of `keep`",
                file.display(),
                path.display()
            );
        }
        Ok(profile)
    }

    /// What every profile's run has besides: git, gh and the package managers.
    pub fn of_tools() -> Result<Self> {
        Self::parse("tools.toml", include_str!("tools.toml"))
    }

    fn parse(file: &str, text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| {
            let remedy = "Correct this line. docs/profiles.md lists every key.";
            FileError::report(file, text, error.span(), error.message(), remedy)
        })
    }
}

fn unknown(name: &str, own_folder: &Path) -> miette::Report {
    let own = own_folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let files = BUILT_IN.files().map(|file| file.path().to_owned()).chain(own);
    let names = files
        .filter_map(|file| Some(file.file_name()?.to_str()?.strip_suffix(".toml")?.to_owned()));
    miette!(
        help = format!(
            "The profiles are {}. Add one in {}, or run any command with \
             `tollhouse run --agent NAME -- COMMAND`.",
            Vec::from_iter(std::collections::BTreeSet::from_iter(names)).join(", "),
            own_folder.display()
        ),
        "there is no profile {name:?}"
    )
}
