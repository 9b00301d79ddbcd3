//! The present permits that a learned one replaces, whose conditions it must keep.

use crate::policy::Rules;
use crate::policy::facts::{Buffers, PolicyRequest};
use crate::policy::rule::{PrincipalScope, Rule};
use crate::policy::tally::Tally;

impl Rules {
    /// The conditions, as Cedar, of each permit that the call relies on. Empty if it has no permit.
    pub(super) fn basis(&self, question: PolicyRequest) -> Vec<String> {
        self.permits_needed(question).iter().map(|permit| self.conditions(permit)).collect()
    }

    /// The first that matches, for each reading of the call. None if some reading has no permit.
    pub(super) fn permits_needed(&self, question: PolicyRequest) -> Vec<&Rule> {
        let buffers = Buffers::default();
        let mut facts = self.facts(question, &buffers);
        let applying: Vec<_> = self.applying(question.actor, question.call).collect();
        let mut tally = Tally::default();
        if tally.add_permits(&applying, &mut facts).is_err() {
            return Vec::new();
        }
        let positions = tally.permits().iter().filter_map(|permit| self.positions.get(&permit.id));
        positions.filter_map(|at| self.rules.get(*at)).collect()
    }

    /// A learned permit's scope names the agent, which need not be in the permit's group.
    fn conditions(&self, permit: &Rule) -> String {
        let group = match &permit.scope.principal {
            PrincipalScope::Group(name) => format!("\nwhen {{ principal in Group::{name:?} }}"),
            PrincipalScope::Any | PrincipalScope::Agent(_) => String::new(),
        };
        match clauses(self.rule_text(&permit.id).unwrap_or_default()) {
            "" => group,
            clauses => format!("{group}\n{clauses}"),
        }
    }
}

/// The `when` and `unless` clauses of a rule, as they were written.
fn clauses(rule: &str) -> &str {
    let mut after_scope = 0;
    let mut last_brace = None;
    let mut bytes = rule.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => {
                while bytes
                    .find(|(_, byte)| b"\"\\".contains(byte))
                    .is_some_and(|(_, byte)| byte == b'\\')
                {
                    bytes.next();
                }
            }
            // Outside a string, a slash can only start a comment.
            b'/' => drop(bytes.find(|(_, byte)| b"\r\n".contains(byte))),
            b')' if last_brace.is_none() => after_scope = at + 1,
            b'{' | b'}' => last_brace = Some(at),
            _ => {}
        }
    }
    last_brace.and_then(|end| rule.get(after_scope..=end)).unwrap_or_default().trim_start()
}

#[cfg(test)]
mod tests {
    use super::clauses;

    #[test]
    fn clauses_are_found_past_strings_and_comments() {
        let start = "@reason(\"a \\\" ) {\") permit (principal, // ) {\n action, resource)";
        let own = "when { (1 > 0) } // }\nunless { \"\\\\\" == \"}\" }";
        assert_eq!(clauses(&format!("{start} {own} // }}\n;")), own);
        assert_eq!(clauses(&format!("{start};")), "");
    }
}
