//! `/holds/<id>`: an actor asks after its own hold, waits on it, or resumes it.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use crate::base::config::Wait;
use crate::doors::listener::router::{Doors, Visit};
use crate::identity::Actor;
use crate::model::{Call, Code, Hold, HoldState, HttpCall, Refusal};
use crate::net::pingora::server::{self, hung_up};

const LONGEST_WAIT: Duration = Duration::from_mins(15);

/// What an agent may know of its hold. Who voted is not part of it.
#[derive(Serialize)]
struct Status<'a> {
    id: &'a str,
    state: HoldState,
    reason: Option<&'a str>,
    created: Timestamp,
    expires: Timestamp,
    /// What to do next, in words that a model can act on.
    detail: &'static str,
}

impl Doors {
    pub async fn hold(&self, mut visit: Visit<'_>, actor: &Arc<Actor>, id: &str, rest: &str) {
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut room = self.gateway.budget.reserve(&actor.agent);
        let read = server::read_body(visit.session, &mut room).await.map(drop);
        drop(room);
        let is_id = id.len() <= 64 && id.bytes().all(|byte| byte.is_ascii_graphic());
        let method = visit.session.req_header().method.clone();
        let refusal = match (read.and_then(|()| wait(query)), method, path) {
            (Err(refusal), ..) => refusal,
            (Ok(wait), Method::GET, "") if is_id => {
                return self.status(visit, actor, id, wait).await;
            }
            (Ok(wait), Method::POST, "/resume") if is_id => {
                return self.resume(visit, actor, id, wait).await;
            }
            _ => Refusal::new(Code::NotFound, "Use GET /holds/<id> or POST /holds/<id>/resume."),
        };
        self.turn_away(&mut visit, Some(actor), None, refusal).await;
    }

    async fn status(&self, mut visit: Visit<'_>, actor: &Actor, id: &str, wait: Duration) {
        let Some(hold) = self.settled(&mut visit, actor, id, wait).await else { return };
        let status = Status {
            id: &hold.id,
            state: hold.state,
            reason: hold.reason.as_deref(),
            created: hold.created,
            expires: hold.expires,
            detail: next_step(&hold),
        };
        let headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (CACHE_CONTROL, HeaderValue::from_static("no-store")),
        ]);
        let body = serde_json::to_string(&status).unwrap_or_default() + "\n";
        server::reply(visit.session, StatusCode::OK, headers, body.into()).await;
    }

    async fn resume(&self, mut visit: Visit<'_>, actor: &Arc<Actor>, id: &str, wait: Duration) {
        if !wait.is_zero() && self.settled(&mut visit, actor, id, wait).await.is_none() {
            return;
        }
        let resumable = match self.gateway.resumable(visit.door, actor, id).await {
            Ok(resumable) => resumable,
            Err(refusal) => return visit.refuse(&refusal).await,
        };
        if !matches!(resumable.call(), Call::Http(HttpCall { websocket: false, .. })) {
            let reason =
                "Only a plain HTTP call resumes here. Repeat this one the way it was made.";
            let refusal = Refusal::new(Code::BadRequest, reason).on_hold(id);
            return self.turn_away(&mut visit, Some(actor), None, refusal).await;
        }
        let admission = self.gateway.resume(resumable).await;
        let ruling = self.wait(visit.session, admission).await;
        self.obey(visit, ruling).await;
    }

    /// The hold, once it is no longer pending or `wait` is up. `None` if the caller has been
    /// refused or has left.
    async fn settled(
        &self,
        visit: &mut Visit<'_>,
        actor: &Actor,
        id: &str,
        wait: Duration,
    ) -> Option<Hold> {
        let (gateway, deadline) = (&self.gateway, Instant::now() + wait);
        loop {
            let hold = match gateway.own_hold(visit.door, actor, id).await {
                Ok(hold) => hold,
                Err(refusal) => {
                    visit.refuse(&refusal).await;
                    return None;
                }
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if hold.state != HoldState::Pending || left.is_zero() {
                return Some(hold);
            }
            tokio::select! {
                () = hung_up(visit.session) => return None,
                () = gateway.stopping.cancelled() => return Some(hold),
                _ = gateway.holds.settled(id, left) => {}
            }
        }
    }
}

fn wait(query: &str) -> Result<Duration, Refusal> {
    let mut fields = form_urlencoded::parse(query.as_bytes());
    let Some((_, text)) = fields.find(|(name, _)| name == "wait") else {
        return Ok(Duration::ZERO);
    };
    let wait = text.parse().map(Duration::from_secs).ok();
    let wait = wait.or_else(|| Wait::try_from(text.into_owned()).ok().map(|wait| wait.0));
    wait.filter(|wait| *wait <= LONGEST_WAIT).ok_or_else(|| {
        Refusal::new(Code::BadRequest, "`wait` must be a duration such as 30s, of at most 15m.")
    })
}

fn next_step(hold: &Hold) -> &'static str {
    match hold.state {
        HoldState::Pending => {
            "Not executed: a person has yet to decide. Add ?wait=30s to wait for that."
        }
        HoldState::Approved => {
            "Approved. Repeat the identical call, or POST to this URL with /resume added."
        }
        HoldState::Rejected => "Rejected, and not executed. Do not repeat this call.",
        HoldState::Expired => "Expired, and not executed. Make the call again to ask anew.",
        HoldState::Running => "The call is running now.",
        HoldState::Done if hold.result.is_some() => {
            "The call has run. POST to this URL with /resume added to collect its result."
        }
        HoldState::Done => "The call has run.",
        HoldState::Unknown => {
            "The call was sent, and may have taken effect. Check before you repeat it."
        }
    }
}
