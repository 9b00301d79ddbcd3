//! The people who approve, audit and administer, and what they sign in with.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::Display,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    /// Votes on the holds of their groups, and may freeze
    Approver,
    /// Reads the log and every hold
    Auditor,
    /// Manages accounts, freezes and thaws
    Admin,
    /// Only connects their own accounts for their agents, which every role may do
    Member,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CredentialKind {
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
    pub const ALL: [Self; 4] = [Self::Approver, Self::Auditor, Self::Admin, Self::Member];

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl Person {
    pub fn sign_in_method(&self) -> &'static str {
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

impl CredentialKind {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
