//! Refusals of `kubectl exec` and `attach`, in the one way that kubectl prints.

use http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::frame::{CloseFrame, Frame};

use crate::model::{Code, ErrorShape, Refusal};
use crate::net::headers::{add_websocket_upgrade, lists};
use crate::net::pingora::Downstream;

const PROTOCOL: &str = "v5.channel.k8s.io";
const ERROR_CHANNEL: u8 = 3;

/// The gateway carries WebSockets, and no other upgrade.
pub(super) fn check_upgrade(agent: &Downstream) -> Result<(), Refusal> {
    let reason = "kubectl turned to SPDY, which the gateway does not carry. From 1.31 on, that means its WebSocket was \
        held or denied here, or refused by the cluster. `tollhouse runs` says which.";
    match lists(agent.headers(), UPGRADE, "spdy/3.1") {
        true => Err(Refusal::new(Code::BadRequest, reason)),
        false => Ok(()),
    }
}

pub(super) fn is_remote_command(agent: &Downstream) -> bool {
    agent.error_shape == Some(ErrorShape::Kubernetes)
        && lists(agent.headers(), SEC_WEBSOCKET_PROTOCOL, PROTOCOL)
}

/// kubectl hides a refused handshake, and tries SPDY. So this accepts it, and reports the error inside.
pub(super) async fn refuse_remote_command(agent: &mut Downstream, refusal: &Refusal) -> Option<()> {
    let accept = derive_accept_key(agent.headers().get(SEC_WEBSOCKET_KEY)?.as_bytes());
    let mut wire = agent.wire()?.clone();
    let mut headers = HeaderMap::from_iter([
        (SEC_WEBSOCKET_ACCEPT, accept.parse().ok()?),
        (SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(PROTOCOL)),
    ]);
    add_websocket_upgrade(&mut headers);
    let message =
        [vec![ERROR_CHANNEL], refusal.problem(refusal.status(), ErrorShape::Kubernetes)].concat();
    let mut frames = Vec::new();
    Frame::message(message, OpCode::Data(Data::Binary), true).format(&mut frames).ok()?;
    let close = CloseFrame { code: CloseCode::Normal, reason: "".into() };
    Frame::close(Some(close)).format(&mut frames).ok()?;
    if agent.start_empty_response(StatusCode::SWITCHING_PROTOCOLS, headers).await.is_ok() {
        wire.queue(&[&frames]);
        let _ = wire.send().await;
    }
    agent.close_after_response();
    Some(())
}
