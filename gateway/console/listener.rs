//! The console's listener. It shares a process with the agents' doors, so idle or slow clients
//! get only a bounded share of it.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::net::accept;

/// For a handshake, for a request's headers, and for its body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: usize = 1024;

pub async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, routes: Router) {
    let serve = |stream, peer| connection(stream, peer, tls.clone(), routes.clone());
    accept::each(listener, MAX_CONNECTIONS, serve).await;
}

async fn connection(
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    routes: Router,
) -> Option<()> {
    let stream = match tls {
        Some(tls) => {
            Either::Left(tokio::time::timeout(READ_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?)
        }
        None => Either::Right(stream),
    };
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request| {
        request.extensions_mut().insert(ConnectInfo(peer));
        routes.call(request)
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
    server.serve_connection(TokioIo::new(stream), service).await.ok()
}
