//! Serves the programs in a pod that ignore the proxy variables.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::header::HOST;
use http::{Request, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Sidecar;
use crate::base::files::write_public;
use crate::model::{Code, Refusal};
use crate::net::capture::{Capture, POD_ADDRESS, answer_queries, into_async};
use crate::net::hello::{HANDSHAKE, server_name};
use crate::net::wire::Wire;
use crate::net::{accept, trust_stores};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

impl Sidecar {
    /// Serves until it is dropped.
    pub async fn capture(self: Arc<Self>, capture: Capture) -> io::Result<()> {
        let mut accepting = Vec::new();
        for socket in capture.listeners {
            let (sidecar, port) = (self.clone(), socket.local_addr()?.port());
            let serve = move |stream, _peer| sidecar.clone().serve_captured(stream, port);
            accepting.push(accept::each(into_async(socket)?, usize::MAX, serve));
        }
        tokio::select! {
            _ = futures::future::join_all(accepting) => Ok(()),
            failed = answer_queries(capture.resolver, POD_ADDRESS) => failed,
        }
    }

    async fn serve_captured(self: Arc<Self>, stream: TcpStream, port: u16) {
        let mut first = [0];
        if stream.peek(&mut first).await.is_err() || first != [HANDSHAKE] {
            return self.serve_connection(stream, Some(port)).await;
        }
        if let Err(error) = self.tunnel(Wire::new(stream), port).await {
            tracing::warn!("cannot relay a captured connection: {error}");
        }
    }

    /// Sends the CONNECT that the program did not.
    async fn tunnel(
        &self,
        mut agent: Wire,
        port: u16,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let host =
            timeout(HELLO_TIMEOUT, server_name(&agent)).await??.ok_or("its TLS names no host")?;
        let target = format!("{host}:{port}");
        let mut request = Request::connect(&target).header(HOST, &target).body(Body::empty())?;
        self.attach_token(&mut request).await?;
        let response = self.send(request, &mut None).await?;
        if !response.status().is_success() {
            return Err(format!("the gateway answered {} for {target}", response.status()).into());
        }
        let mut gateway = TokioIo::new(hyper::upgrade::on(response).await?);
        // Either side may hang up in any way.
        let _ = tokio::io::copy_bidirectional(&mut agent, &mut gateway).await;
        Ok(())
    }
}

/// Makes a plain request that was captured on `port` into one for a proxy.
pub(super) fn address_to_proxy<B>(request: &mut Request<B>, port: u16) -> Result<(), Refusal> {
    let address = || {
        let stated: http::uri::Authority =
            request.headers().get(HOST)?.to_str().ok()?.parse().ok()?;
        // The gateway refuses a request whose URL and `Host` differ.
        let is_same_port = stated.port_u16().unwrap_or(80) == port;
        let uri = Uri::builder().scheme("http").authority(is_same_port.then_some(stated)?);
        uri.path_and_query(request.uri().path_and_query()?.clone()).build().ok()
    };
    *request.uri_mut() = address().ok_or_else(|| {
        Refusal::new(Code::BadRequest, "Host must name a host, and the port that was dialled.")
    })?;
    Ok(())
}

/// Writes the CA for Java and for Chromium, beside the file `ca`.
pub(super) fn write_trust_stores(ca: &Path, pem: &[u8]) -> io::Result<()> {
    write_public(&ca.with_file_name(trust_stores::JAVA_FILE), &trust_stores::for_java(pem))?;
    write_public(&ca.with_file_name(trust_stores::CHROMIUM_FILE), &trust_stores::for_chromium(pem))
}
