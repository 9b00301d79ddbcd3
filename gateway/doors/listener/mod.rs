//! Accepts agents' connections.

mod ca;
mod connect;
mod connection;
mod google;
mod limiter;
mod router;
mod sandboxes;
mod target;
mod token;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::server::danger::ClientCertVerifier;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::http::HttpDoor;
use super::mcp::McpDoor;
use crate::base::config::Name;
use crate::identity::Actor;
use crate::model::Door;
use crate::net::tls::{self, H1, H2};
use crate::net::wire::Wire;
use crate::net::{self, RouteConfig};
use crate::pipeline::Gateway;
pub use ca::Ca;
use connection::{ConnectionContext, HEAD_AT_SHUTDOWN, write_error};
use limiter::ConnectionLimiter;
pub use sandboxes::Attachments;

pub struct Listener {
    gateway: Arc<Gateway>,
    network: Arc<net::Settings>,
    routes: BTreeMap<Name, RouteConfig>,
    ca: Ca,
    limiter: Arc<ConnectionLimiter>,
    http: HttpDoor,
    mcp: Arc<McpDoor>,
}

/// What a listening socket says about those who connect.
#[derive(Clone)]
enum Entrance {
    /// Each must show a credential.
    Public(Option<TlsAcceptor>),
    /// The proxy port of this actor's sandbox.
    Sandbox(Arc<Actor>),
    /// An address at which its sandbox catches programs that ignore the proxy.
    Captured(Arc<Actor>, SocketAddr),
}

/// What the agents' listener speaks, if `egress.tls` is set.
pub fn acceptor(
    network: &net::Settings,
    clients: Arc<dyn ClientCertVerifier>,
) -> miette::Result<Option<TlsAcceptor>> {
    // CONNECT needs HTTP/1.1, so only a client that offers nothing else gets HTTP/2.
    let load = |files| tls::listener(&network.file, files, clients, [H1, H2]);
    network.egress.tls.as_ref().map(load).transpose()
}

impl Listener {
    pub fn new(
        gateway: Arc<Gateway>,
        network: Arc<net::Settings>,
        routes: BTreeMap<Name, RouteConfig>,
        ca: Ca,
        http: HttpDoor,
        mcp: Arc<McpDoor>,
    ) -> Arc<Self> {
        let limiter = ConnectionLimiter::new(gateway.limits());
        Arc::new(Self { gateway, network, routes, ca, limiter, http, mcp })
    }

    /// Serves `socket` until the shutdown begins.
    pub fn start(self: &Arc<Self>, socket: TcpListener) -> miette::Result<()> {
        let tls = acceptor(&self.network, self.gateway.identity().client_verifier())?;
        // The usual allowance of 1,024 open files is far below `limits.connections`.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        self.gateway.shutdown().spawn_call(self.clone().accept_all(socket, Entrance::Public(tls)));
        Ok(())
    }

    async fn accept_all(self: Arc<Self>, mut socket: TcpListener, entrance: Entrance) {
        let shutdown = self.gateway.shutdown();
        let serve = |stream: TcpStream| {
            let _ = stream.set_nodelay(true);
            shutdown.spawn_call(self.clone().admit_connection(Wire::new(stream), entrance.clone()));
        };
        // axum's `accept` logs and waits out errors such as a full table of files.
        let accept = axum::serve::Listener::accept;
        while let Some((stream, _)) =
            shutdown.draining().run_until_cancelled(accept(&mut socket)).await
        {
            serve(stream);
        }
        // A sandbox's socket stays open in its run, for the next gateway.
        if matches!(entrance, Entrance::Public(_)) {
            net::accept::stop_handshakes(&socket).await;
        }
        // Closing the socket would reset the connections that the kernel has queued.
        let Ok(socket) = socket.into_std() else { return };
        let queued: Vec<_> = socket.incoming().map_while(Result::ok).take(4096).collect();
        drop(socket);
        for stream in queued {
            if let Ok(stream) =
                stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
            {
                serve(stream);
            }
        }
    }

    /// Counts a new connection against the limits, secures it, and serves it to its end.
    async fn admit_connection(self: Arc<Self>, mut wire: Wire, entrance: Entrance) {
        let gateway = &self.gateway;
        let slot = self.limiter.take().map(Arc::new);
        let mut chain = None;
        if let Entrance::Public(Some(tls)) = &entrance {
            let handshake = Box::pin(timeout(gateway.limits().tls.0, tls.accept(wire)));
            let over_limit = async {
                match &slot {
                    Ok(slot) => slot.evicted().await,
                    Err(refusal) => refusal.clone(),
                }
            };
            wire = tokio::select! {
                secured = gateway.shutdown().unless_draining(HEAD_AT_SHUTDOWN, handshake) => match secured {
                    Some(Ok(Ok(secured))) => {
                        chain = secured.get_ref().1.peer_certificates().map(Arc::from);
                        Wire::new(secured)
                    }
                    _ => return,
                },
                refusal = over_limit => return drop(gateway.refuse(Door::Proxy, None, None, refusal).await),
            };
        }
        let refusal = match slot {
            Ok(slot) => {
                let connection =
                    ConnectionContext { slot: slot.clone(), actor: None, chain, tunnel: None };
                tokio::select! {
                    biased;
                    () = self.serve_entrance(wire.clone(), connection, entrance) => return,
                    refusal = slot.evicted() => refusal,
                }
            }
            Err(refusal) => refusal,
        };
        write_error(&wire, &gateway.refuse(Door::Proxy, None, None, refusal).await);
        // It has no slot, so it may not linger for long.
        let _ = timeout(Duration::from_millis(100), self.linger(wire)).await;
    }

    async fn serve_entrance(
        self: &Arc<Self>,
        mut wire: Wire,
        mut connection: ConnectionContext,
        entrance: Entrance,
    ) {
        match entrance {
            Entrance::Public(_) => {}
            Entrance::Sandbox(actor) => connection.actor = Some(actor),
            Entrance::Captured(actor, address) => {
                // A tunnel may begin before any request is read, so it is counted now.
                if let Err(refusal) = connection.slot.claim(&actor.id) {
                    return drop(
                        self.gateway.refuse(Door::Proxy, Some(&actor), None, refusal).await,
                    );
                }
                let Some((inner, tunnel)) =
                    Box::pin(self.enter_captured(wire, &actor, address)).await
                else {
                    return;
                };
                wire = inner;
                connection.tunnel = Some(tunnel);
                connection.actor = Some(actor);
            }
        }
        self.serve_connection(wire, connection).await;
    }
}
