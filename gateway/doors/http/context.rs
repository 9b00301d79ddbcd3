//! The agent's side of an HTTP request: how it is refused, and how it waits.

use http::header::{LOCATION, PROXY_AUTHENTICATE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::identity::Actor;
use crate::model::memory::Reservation;
use crate::model::{Body, Call, Code, Door, Payload, Refusal, Scheme};
use crate::net::headers::content_length;
use crate::net::pingora::Downstream;
use crate::pipeline::{Caller, Gateway, Presence, Waiting};

/// The gateway's own name for an agent that has nothing but a proxy setting.
pub const OWN_HOST: &str = "tollhouse.internal";
const BASIC_CHALLENGE: HeaderValue = HeaderValue::from_static("Basic realm=\"Tollhouse\"");

/// A request on its way through a door.
pub struct RequestContext<'a> {
    pub agent: &'a mut Downstream,
    pub door: Door,
    /// The scheme that was asked for, if the request came by way of the proxy.
    pub proxied: Option<Scheme>,
}

/// A request as the pipeline's caller.
pub(super) struct HttpCaller<'a> {
    pub agent: &'a mut Downstream,
    pub memory: Reservation,
}

impl RequestContext<'_> {
    /// Records and sends a refusal that the door made by itself.
    pub async fn record_refusal(
        &mut self,
        gateway: &Gateway,
        actor: Option<&Actor>,
        host: Option<&str>,
        refusal: Refusal,
    ) {
        let recorded = gateway.refuse(self.door, actor, host, refusal).await;
        self.refuse(&recorded).await;
    }

    /// Sends a refusal that is already recorded.
    pub async fn refuse(&mut self, refusal: &Refusal) {
        let mut status = refusal.status();
        let mut headers = HeaderMap::new();
        if refusal.code == Code::Unauthenticated && self.proxied.is_some() {
            status = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            headers.insert(PROXY_AUTHENTICATE, BASIC_CHALLENGE);
        } else if refusal.code == Code::Unauthenticated {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            // git presents the password in its URL only when asked in this way.
            headers.append(WWW_AUTHENTICATE, BASIC_CHALLENGE);
        }
        if let (Code::Pending, Some(hold)) = (refusal.code, &refusal.hold) {
            let origin = self.proxied.map(|scheme| format!("{}://{OWN_HOST}", scheme.as_str()));
            let location = format!("{}/holds/{hold}", origin.unwrap_or_default());
            headers.extend(HeaderValue::try_from(location).map(|value| (LOCATION, value)));
        }
        Box::pin(self.agent.refuse(refusal, status, headers)).await;
    }
}

impl<'a> HttpCaller<'a> {
    pub fn new(agent: &'a mut Downstream, memory: Reservation) -> Self {
        Self { agent, memory }
    }

    pub fn into_memory(self) -> Reservation {
        self.memory
    }
}

impl Caller for HttpCaller<'_> {
    fn waiting(&self) -> Waiting {
        Waiting::Plain
    }

    async fn stay(&mut self, _: &str, over: impl Future<Output = ()> + Send) -> Presence {
        tokio::select! {
            biased;
            () = self.agent.hung_up() => Presence::Gone,
            () = over => Presence::Listening,
        }
    }

    async fn read_whole(&mut self, call: &Call) -> Result<Call, Refusal> {
        let Some(call) = call.as_http().filter(|call| matches!(call.body, Body::Streamed(_)))
        else {
            return Err(Refusal::new(
                Code::Unavailable,
                "The rules asked for more of a body that had ended.",
            ));
        };
        self.memory.check_length(content_length(&call.headers).unwrap_or_default())?;
        let mut body = call.body.bytes().to_vec();
        while self.agent.read_more(&mut self.memory, &mut body).await? {}
        let mut whole = call.clone();
        whole.body = Body::Whole(Payload(body.into()));

        Ok(Call::Http(whole))
    }
}
