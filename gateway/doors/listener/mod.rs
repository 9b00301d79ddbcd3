//! Accepts agents' connections.

pub mod ca;
pub mod connect;
pub mod connection;
pub mod limiter;
pub mod router;
pub mod sandboxes;
pub mod token;

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::listener::connection::{BEGUN, Link, farewell};
use super::listener::router::Doors;
use crate::identity::Actor;
use crate::model::Door;
use crate::net::wire::{Io, Wire};

impl Doors {
    pub async fn listen(self: Arc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        // The usual allowance of 1,024 open files is far below `limits.connections`.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let gateway = &self.gateway;
        let take_up = |stream: TcpStream| {
            let _ = stream.set_nodelay(true);
            gateway.tasks.spawn(self.clone().attend(Wire::new(stream), tls.clone(), None));
        };
        while let Some(accepted) = gateway.stopping.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => take_up(stream),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        // Closing the listener would reset the connections that the kernel has queued.
        let Ok(listener) = listener.into_std() else { return };
        let queued: Vec<_> = listener.incoming().map_while(Result::ok).take(4096).collect();
        drop(listener);
        for stream in queued {
            if let Ok(stream) =
                stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
            {
                take_up(stream);
            }
        }
    }

    /// Serves a connection to its end. With `actor`, its requests need no token.
    pub async fn serve(self: Arc<Self>, stream: impl Io, actor: Option<Arc<Actor>>) {
        self.attend(Wire::new(stream), None, actor).await;
    }

    async fn attend(
        self: Arc<Self>,
        mut wire: Wire,
        tls: Option<TlsAcceptor>,
        actor: Option<Arc<Actor>>,
    ) {
        let gateway = &self.gateway;
        let seat = self.seats.take().map(Arc::new);
        let mut chain = None;
        if let Some(tls) = tls {
            let handshake = Box::pin(timeout(gateway.config.limits.tls.0, tls.accept(wire)));
            let unwanted = async {
                match &seat {
                    Ok(seat) => seat.evicted().await,
                    Err(refusal) => refusal.clone(),
                }
            };
            wire = tokio::select! {
                secured = self.unless_stopped(BEGUN, handshake) => match secured {
                    Some(Ok(Ok(secured))) => {
                        chain = secured.get_ref().1.peer_certificates().map(Arc::from);
                        Wire::new(secured)
                    }
                    _ => return,
                },
                refusal = unwanted => return drop(gateway.refuse(Door::Proxy, None, None, refusal).await),
            };
        }
        let refusal = match seat {
            Ok(seat) => {
                let link = Link { seat: seat.clone(), actor, chain, tunnel: None };
                tokio::select! {
                    biased;
                    () = self.converse(wire.clone(), link) => return,
                    refusal = seat.evicted() => refusal,
                }
            }
            Err(refusal) => refusal,
        };
        farewell(&wire, &gateway.refuse(Door::Proxy, None, None, refusal).await);
        // It has no seat, so it may not linger for long.
        let _ = timeout(Duration::from_millis(100), self.linger(wire)).await;
    }
}
