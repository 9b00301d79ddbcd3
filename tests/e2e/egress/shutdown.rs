//! Stopping the gateway, or an actor, while streams are open.

use rustix::process::Signal;

use super::raw::{Raw, proxied};
use super::{both_versions, column, event_streams, h2_server, open_gate};
use crate::harness::{Gate, PERMIT_ALL, Upstream, authority_pem, eventually};

async fn listener_closes(gate: &Gate) {
    // A handshake that meets the closing would wait a second to try again.
    let closed = async || {
        let connect = tokio::net::TcpStream::connect(gate.agents());
        tokio::time::timeout(std::time::Duration::from_millis(100), connect).await.ok()?.err()
    };
    eventually("the listener to close", closed).await;
}

#[tokio::test]
async fn a_shutdown_waits_for_calls_and_for_nothing_else() {
    let (app, mut feeds) = event_streams();
    let (api, pinned) = (h2_server("api.test", app).await, Upstream::tls("pinned.test").await);
    let config = "limits = { drain = '1h', idle_connection = '1h', header_time = '1h', tls = '1h' }
                  egress.tunnel = ['pinned.test']";
    let mut gate = Gate::new()
        .policy(PERMIT_ALL)
        .upstream(&api)
        .upstream(&pinned)
        .config(config)
        .start()
        .await;
    let token = gate.token("coder", "coder-1").await;
    let mut idle = vec![
        Raw::to(&gate).await,
        Raw::tunnel(&gate, "api.test:443", &token).await,
        Raw::tunnel(&gate, "pinned.test:443", &token).await,
        Raw::inside(&gate, "api.test", &token, "http/1.1").await,
        Raw::inside(&gate, "api.test", &token, "h2").await,
    ];
    idle[4].send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
    let tunnel = Raw::tunnel(&gate, "pinned.test:443", &token).await;
    idle.push(tunnel.secure(&authority_pem(), "pinned.test", "h2").await.unwrap());
    let mut calls = Vec::new();
    for agent in both_versions(&gate).await {
        calls.push((agent.get(api.url("/")).send().await.unwrap(), feeds.recv().await.unwrap()));
    }

    gate.signal(Signal::TERM);
    listener_closes(&gate).await;
    for (response, feed) in calls {
        feed.send(Ok("data: last\n\n".into())).await.unwrap();
        drop(feed);
        assert_eq!(response.text().await.unwrap(), "data: last\n\n");
    }
    gate.stop().await;
    let endings = column(&gate.outcomes(4).await, "ending");
    assert_eq!(endings.iter().filter(|ending| *ending == "completed").count(), 2, "{endings:?}");
}

#[tokio::test]
async fn a_freeze_cuts_streams_and_tunnels() {
    let (app, mut feeds) = event_streams();
    let (api, pinned) = (h2_server("api.test", app).await, Upstream::tls("pinned.test").await);
    let setup = Gate::new().policy(PERMIT_ALL).upstream(&api).upstream(&pinned);
    let gate = setup.config("egress.tunnel = ['pinned.test']").start().await;
    let tunnel = Raw::tunnel(&gate, "pinned.test:443", &gate.token("coder", "coder-1").await).await;
    let tunnel = tunnel.secure(&authority_pem(), "pinned.test", "http/1.1").await.unwrap();
    let mut calls = Vec::new();
    for agent in both_versions(&gate).await {
        calls.push((agent.get(api.url("/")).send().await.unwrap(), feeds.recv().await.unwrap()));
    }
    gate.cli(&["freeze", "coder-1"]).await.ok();
    for (response, feed) in calls {
        assert!(!response.bytes().await.unwrap_err().is_timeout());
        feed.closed().await;
    }
    tunnel.rest().await;
    assert_eq!(column(&gate.outcomes(3).await, "ending"), ["aborted"; 3]);
}

#[tokio::test]
async fn a_request_that_has_begun_is_answered_and_told_to_close() {
    let api = Upstream::plain("api.test").await;
    let mut gate = open_gate(&api).await;
    let request = proxied("GET http://api.test/", &gate.token("coder", "coder-1").await, "");
    let mut agent = Raw::to(&gate).await;
    agent.send(request).await;
    gate.signal(Signal::TERM);
    listener_closes(&gate).await;
    agent.ask("\r\n").await.is(200).says("connection: close");
    gate.stop().await;
}
