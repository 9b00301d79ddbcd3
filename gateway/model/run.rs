//! What is recorded about a `tollhouse run`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Host;

/// What a run tells its gateway, in this order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RunReport {
    Start(Box<Run>),
    /// Some of its changes. There may be any number of these.
    Files(Vec<FileChange>),
    End(RunEnding, FileSummary),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub command: Vec<String>,
    pub folder: String,
    /// The account on the host that started it.
    pub user: String,
    pub groups: Vec<String>,
    pub read: Vec<String>,
    pub write: Vec<String>,
    /// Such as `memory 4 GiB`.
    pub caps: Vec<String>,
    /// The hosts for which it lent the gateway a sign-in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lent_for: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<ProfileUse>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "ending", rename_all = "snake_case")]
pub enum RunEnding {
    /// With a shell's status: 128 and the signal's number if one ended the command.
    Exited {
        status: u8,
    },
    OutOfTime,
    /// Tollhouse ended it, since its sandbox no longer held.
    Stopped,
    /// `tollhouse run` itself was killed, or its machine went down.
    Killed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Changed,
    Deleted,
    Renamed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileChange {
    pub change: ChangeKind,
    /// From the run's folder if it lies there, and otherwise absolute.
    pub path: String,
    /// Its path before it was renamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// It is git's own, or git ignored it before the run, so only its name is kept.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignored: bool,
    /// The hex BLAKE3 of the file, or of a link's target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FileSummary {
    /// How many files changed that are not ignored, and the first few.
    pub count: u64,
    pub first: Vec<FileChange>,
    pub ignored: u64,
    /// What was kept from the host or could not be read, a sentence each.
    pub notes: Vec<String>,
}

/// A run in short.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunAccount {
    pub calls: u64,
    pub denied: u64,
    /// The most frequent kinds.
    pub denials: Vec<Denial>,
    /// Holds that are pending, or approved and not used.
    pub open_holds: Vec<String>,
    pub files: FileSummary,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Denial {
    pub count: u64,
    pub call: String,
    /// What would let it through.
    pub remedy: String,
}

/// What stands in a prompt for a secret begins with this.
pub const MARKER_START: &str = "[REDACTED:";

/// A credential that a run hands to its gateway, for its own actor. It is never recorded.
#[derive(Clone, Serialize, Deserialize)]
pub struct LentCredential {
    pub host: Host,
    pub path: Option<String>,
    pub header: String,
    pub secret: LentSecret,
}

/// A `prefix`, such as `Bearer `, comes before the token in the header.
#[derive(Clone, Serialize, Deserialize)]
pub enum LentSecret {
    Value { prefix: String, token: String },
    Basic { username: String, password: String },
    File { prefix: String, file: SignInFile },
}

impl LentSecret {
    /// Unless it lies in a file.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Value { token: text, .. } | Self::Basic { password: text, .. } => Some(text),
            Self::File { .. } => None,
        }
    }
}

/// A JSON file in which a program keeps its sign-in. Places in it are JSON pointers.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignInFile {
    pub path: PathBuf,
    pub token: String,
    pub renewal: Option<Renewal>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    pub url: url::Url,
    pub client_id: String,
    pub refresh_token: String,
    /// Milliseconds since 1970. Without it, the token is a JWT that says when it expires.
    pub expires: Option<String>,
}

/// How a profile was applied to a run, so that a playback can do the same.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ProfileUse {
    pub name: String,
    /// The names of the sign-ins in use.
    pub sign_ins: Vec<String>,
    /// What those fill into the agent's settings. None is a secret.
    pub values: BTreeMap<String, String>,
    pub servers: Vec<String>,
}

/// What a gateway tells a run about a hold. It has none of the agent's text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HoldNotice {
    pub hold: String,
    pub rule: String,
}
