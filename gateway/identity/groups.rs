//! The groups that the config puts agents in, whatever their credentials say.

use std::collections::BTreeMap;

/// `groups` of each `[agent.<name>]`, by the agent's name as policies spell it.
#[derive(Debug, Default)]
pub struct AgentGroups(pub BTreeMap<String, Vec<String>>);

impl AgentGroups {
    /// Adds those of the agent's groups that `groups` lacks.
    pub fn add(&self, agent: &str, groups: &mut Vec<String>) {
        for group in self.0.get(agent).into_iter().flatten() {
            if !groups.contains(group) {
                groups.push(group.clone());
            }
        }
    }
}
