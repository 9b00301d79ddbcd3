//! The accept loop of a plain HTTP listener.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// Serves each connection in a task, at most `limit` at once. Dropping this closes them all.
pub async fn each<F>(
    mut listener: TcpListener,
    limit: usize,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            // This `accept` waits out a failure, such as a lack of file descriptors.
            (stream, peer) = axum::serve::Listener::accept(&mut listener), if connections.len() < limit => {
                let _ = stream.set_nodelay(true);
                connections.spawn(serve(stream, peer));
            }
        }
    }
}
