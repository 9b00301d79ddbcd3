//! Says what a difference is, to a person who reviews rules.

use super::{Difference, Doubt, Widening};
use crate::model::Verdict;
use crate::policy::Decision;
use crate::policy::author::TestCase;
use crate::policy::destinations::UNNAMED;
use crate::policy::rule::Resource;

/// Which side is the wider one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    NewIsWider,
    OldIsWider,
    BeyondCeiling,
}

impl Widening {
    pub fn names_a_rule(&self) -> bool {
        !matches!(self, Self::Allowed | Self::Unheld)
    }

    pub fn title(&self, direction: Direction) -> String {
        let (wider, narrower) = match self {
            Self::Allowed => ("Newly allowed".into(), "Newly denied".into()),
            Self::Unheld => ("Newly unheld".into(), "Newly held".into()),
            Self::Approval(rule) => {
                (format!("Milder approval than {rule}"), format!("Stricter approval, by {rule}"))
            }
            Self::Budget(rule) => {
                (format!("No budget as tight as {rule}"), format!("New or tighter budget {rule}"))
            }
            Self::Label(label) => {
                (format!("No longer labelled {label}"), format!("Newly labelled {label}"))
            }
            Self::ExtraLabel(label) => {
                (format!("Newly labelled {label}"), format!("No longer labelled {label}"))
            }
        };
        match (direction, self) {
            (Direction::OldIsWider, _) => narrower,
            (Direction::BeyondCeiling, Self::Allowed) => "Allowed".into(),
            (Direction::BeyondCeiling, Self::Unheld) => "Not held".into(),
            (Direction::BeyondCeiling, Self::Label(label)) => format!("Not labelled {label}"),
            (Direction::BeyondCeiling, Self::ExtraLabel(label)) => format!("Labelled {label}"),
            _ => wider,
        }
    }
}

fn place(resource: &Resource) -> String {
    match resource {
        Resource::Host(name) => {
            match name.strip_prefix(UNNAMED).and_then(|it| it.strip_prefix('.')) {
                Some("example" | UNNAMED) => "any other host".into(),
                Some(domain) => format!("other hosts in {domain}"),
                None => name.clone(),
            }
        }
        Resource::Server(name) if name == UNNAMED => "any other MCP server".into(),
        other => other.to_string(),
    }
}

fn verdict(decision: &Decision) -> String {
    let by = decision.rules.join(", ");
    match decision.verdict {
        Verdict::Allow => format!("allowed by {by}"),
        Verdict::Hold => format!("held by {by}"),
        Verdict::Deny if by.is_empty() => "not permitted".into(),
        Verdict::Deny => format!("denied by {by}"),
    }
}

impl Difference {
    /// Which calls it is about.
    pub fn subject(&self) -> String {
        let operation =
            self.operation.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{} on {}{operation}", self.actions.join(", "), place(&self.resource))
    }

    /// The decisions of the old rules or the ceiling, and of the others.
    pub fn verdicts(&self, direction: Direction) -> [String; 2] {
        match direction {
            Direction::OldIsWider => [&self.wider, &self.narrower].map(verdict),
            _ => [&self.narrower, &self.wider].map(verdict),
        }
    }

    pub fn describe(&self, direction: Direction) -> String {
        let ([before, after], title) = (self.verdicts(direction), self.widening.title(direction));
        match direction {
            Direction::BeyondCeiling => {
                format!("{title}: {}. It is {after}, and in the ceiling {before}.", self.subject())
            }
            _ => format!("{title}: {}. It was {before}, and is {after}.", self.subject()),
        }
    }

    /// As a test that the new rules pass, or that rules beyond the ceiling fail.
    pub fn test_case(&self, direction: Direction) -> TestCase {
        let decision =
            if direction == Direction::NewIsWider { &self.wider } else { &self.narrower };
        TestCase { expect: Some(decision.verdict.into()), ..self.case.clone() }
    }

    pub fn case(&self, direction: Direction) -> String {
        self.test_case(direction).to_toml().trim_end().into()
    }
}

impl Doubt {
    pub fn subject(&self) -> String {
        format!("{} on {}", self.action, place(&self.resource))
    }

    pub fn describe(&self, direction: Direction) -> String {
        let title = self.widening.title(direction);
        format!("{title}? {}: {}.", self.subject(), self.why)
    }
}
