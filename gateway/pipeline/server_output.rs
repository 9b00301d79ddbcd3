//! What a stdio server prints. It may repeat a call's arguments, so it is its actor's content.

use std::sync::Arc;

use super::Gateway;
use crate::identity::Actor;
use crate::model::{Content, Entry};

pub struct ServerOutput {
    pub(super) gateway: Arc<Gateway>,
    pub(super) actor: Arc<Actor>,
}

impl ServerOutput {
    /// A frozen actor's lines are dropped, since its content may be being erased.
    pub fn record(&self, server: &str, stream: &str, line: &str) {
        let parts = &self.gateway.parts;
        if parts.freezes.check(&self.actor).and(parts.log.has_room(&self.actor.id)).is_ok() {
            let entry = Entry::admin(&format!("server_{stream}"), None, Some(server));
            let entry = Entry { subject: Some(self.actor.subject().clone()), ..entry };
            parts.log.enqueue(entry.with(Content::Text(line.into())));
        }
    }
}
