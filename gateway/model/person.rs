//! The people who approve, audit and administer, and what they sign in with.

use std::collections::BTreeSet;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Votes on the holds of their groups, and may freeze
    Approver,
    /// Reads the log and every hold
    Auditor,
    /// Manages accounts, freezes and thaws
    Admin,
}

#[derive(Clone, Default, Serialize)]
pub struct Person {
    /// In lower case. It never changes, so that a quorum counts each person once.
    #[serde(rename = "id")]
    pub name: String,
    #[serde(skip)]
    pub password: Option<String>,
    /// The issuer and subject of an account from single sign-on.
    pub subject: Option<String>,
    pub roles: BTreeSet<Role>,
    pub groups: BTreeSet<String>,
    /// Other names by which a token may say that an agent acts for this person.
    pub aliases: BTreeSet<String>,
    pub disabled: bool,
    pub signed_in: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PassKind {
    Session,
    Token,
    Link,
}

pub struct Token {
    pub id: String,
    pub label: String,
    pub expires: Timestamp,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Approver, Self::Auditor, Self::Admin];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Approver => "approver",
            Self::Auditor => "auditor",
            Self::Admin => "admin",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Person {
    pub fn way_in(&self) -> &'static str {
        match self {
            Self { disabled: true, .. } => "disabled",
            Self { subject: Some(_), .. } => "single sign-on",
            Self { password: Some(_), .. } => "password",
            _ => "no password yet",
        }
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    /// Groups count only together with the approver role.
    pub fn votes_in(&self, group: &str) -> bool {
        self.has(Role::Approver) && self.groups.contains(group)
    }
}

impl PassKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Token => "token",
            Self::Link => "link",
        }
    }
}
