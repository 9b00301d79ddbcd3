//! Puts a call to the pipeline, and acts on each answer that it can give.

pub mod holds;
pub mod relay;
pub mod request;
pub mod splice;
pub mod upload;

use std::sync::Arc;

use pingora_core::protocols::http::ServerSession;

use super::listener::router::{Doors, Visit};
use crate::identity::Actor;
use crate::model::call::git;
use crate::model::memory::Reservation;
use crate::model::{Body, Call, Code, HttpCall, Payload, Refusal, Reply};
use crate::net::headers::content_length;
use crate::net::pingora::server::{self, hung_up, read_more};
use crate::pipeline::{Admission, Permit};

/// What is left to do once any hold has been waited for.
pub enum Ruling {
    Forward(Permit),
    Stored(Reply),
    Refused(Refusal),
    /// The caller hung up while its call was held.
    Left,
}

impl Doors {
    pub async fn admit(
        &self,
        visit: Visit<'_>,
        actor: &Arc<Actor>,
        call: HttpCall,
        mut room: Reservation,
    ) {
        let is_streamed = matches!(call.body, Body::Streamed(_));
        let mut copy = (is_streamed || request::is_git(&call)).then(|| Box::new(call.clone()));
        let mut admission = self.gateway.admit(actor, Call::Http(call)).await;
        if let (Admission::NeedsBody, Some(call)) = (&admission, &mut copy) {
            admission = Box::pin(self.admit_whole(visit.session, actor, call, &mut room)).await;
        }
        let ruling = self.wait(visit.session, admission).await;
        if let (Ruling::Refused(refusal), Some(call)) = (&ruling, &copy)
            && let Some(reply) = git::refusal_reply(call, refusal)
        {
            // git reads no answer until it has sent its pack.
            let patience = self.gateway.config.limits.idle_stream.0;
            let _ = tokio::time::timeout(patience, visit.session.drain_request_body()).await;
            return self.obey(visit, Ruling::Stored(reply)).await;
        }
        self.obey(visit, ruling).await;
    }

    async fn admit_whole(
        &self,
        session: &mut ServerSession,
        actor: &Arc<Actor>,
        call: &mut HttpCall,
        room: &mut Reservation,
    ) -> Admission {
        let read = async {
            let most = self.gateway.config.limits.body.0;
            if content_length(&call.headers).is_some_and(|length| length > most as u64) {
                room.grow(most + 1)?;
            }
            let mut body = call.body.bytes().to_vec();
            while read_more(session, room, &mut body).await? {}
            call.body = Body::Whole(Payload(body.into()));
            Ok(())
        };
        let read = read.await;
        let call = Call::Http(call.clone());
        match read {
            Ok(()) => self.gateway.admit(actor, call).await,
            Err(refusal) => {
                let host = Some(call.resource());
                Admission::Refused(
                    self.gateway.refuse(call.door(), Some(actor), host, refusal).await,
                )
            }
        }
    }

    /// Gives a held call `approval.wait` on its connection.
    pub async fn wait(&self, session: &mut ServerSession, mut admission: Admission) -> Ruling {
        loop {
            admission = match admission {
                Admission::Held(mut held) => {
                    tokio::select! {
                        biased;
                        () = hung_up(session) => return Ruling::Left,
                        () = held.settled(self.gateway.config.approval.wait()) => {}
                    }
                    Box::pin(self.gateway.after_wait(held)).await
                }
                Admission::Forward(permit) => return Ruling::Forward(permit),
                Admission::Stored(reply) => return Ruling::Stored(reply),
                Admission::Refused(refusal) => return Ruling::Refused(refusal),
                Admission::NeedsBody => {
                    let reason = "The rules asked for more of a body that had ended.";
                    return Ruling::Refused(Refusal::new(Code::Unavailable, reason));
                }
            }
        }
    }

    pub async fn obey(&self, mut visit: Visit<'_>, ruling: Ruling) {
        self.close_if_stopping(visit.session);
        match ruling {
            Ruling::Forward(permit) => self.relay(visit, permit).await,
            Ruling::Stored(Reply { status, headers, body }) => match status.try_into() {
                Ok(code) if status >= 200 && body.is_whole() => {
                    Box::pin(server::reply(visit.session, code, headers, body.kept.0)).await;
                }
                _ => visit.refuse(&spent()).await,
            },
            Ruling::Refused(refusal) => visit.refuse(&refusal).await,
            Ruling::Left => {}
        }
    }
}

pub fn spent() -> Refusal {
    Refusal::new(Code::Spent, "The call has run, and its answer could not be kept.")
}
