//! Asks GitHub where a mutation's ids lie. The query is a call of the actor's like any other.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;

use tokio::time::timeout;

use super::HttpDoor;
use crate::identity::Actor;
use crate::model::call::github::NodeIds;
use crate::model::{Call, Refusal};
use crate::net::activity::no_answer;
use crate::pipeline::{Admitted, Permit};

const MAX_ANSWER_BYTES: usize = 256 << 10;

impl HttpDoor {
    /// `None` if no rule needs them, or they cannot all be found.
    pub(super) async fn look_up_repositories(
        &self,
        actor: &Arc<Actor>,
        call: &Call,
    ) -> Option<BTreeSet<String>> {
        let rules = self.gateway.rules();
        let mutation = call.as_http().filter(|_| rules.reads_github(actor, call))?;
        let ids = NodeIds::of(mutation)?;
        let lookup = Call::Http(ids.lookup(mutation));
        let permit = match self.gateway.admit_unless_held(actor, lookup).await.ok()? {
            Admitted::Forward(permit) => permit,
            Admitted::Stored(reply) => return ids.repositories(&reply.body.kept.0),
        };
        let limit = self.gateway.limits().first_byte;
        let in_time = async {
            timeout(limit.0, self.fetch(&permit)).await.unwrap_or_else(|_| Err(no_answer(limit)))
        };
        let answered = permit.unless_revoked(pin!(in_time)).await;
        match answered {
            Ok(answer) => ids.repositories(&answer),
            Err(cause) => {
                permit.fail(cause).await;
                None
            }
        }
    }

    async fn fetch(&self, permit: &Permit) -> Result<Vec<u8>, Refusal> {
        let (mut forwarded, mut upload) = self.upstreams.forward(permit, None).await?;
        upload.send_queued().await;
        let mut head = forwarded.head().await?;
        let mut body = forwarded.into_body(&mut head)?;
        permit.begin_reply(head.status, head.headers);
        let mut answer = Vec::new();
        while let Some(chunk) = body.chunk().await? {
            permit.release(&chunk).await?;
            answer.extend_from_slice(&chunk);
            if answer.len() > MAX_ANSWER_BYTES {
                return Err(Refusal::upstream_failed("GitHub's answer is too long."));
            }
        }
        permit.complete();
        if upload.is_sent() {
            body.reuse_connection();
        }
        Ok(answer)
    }
}
