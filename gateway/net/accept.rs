//! The accept loop of a plain HTTP listener, and how a listener stops taking new connections.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockFilter, SockRef};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// How long a handshake that has begun gets to end: a round trip within a region.
const HANDSHAKE_TIME: Duration = Duration::from_millis(10);

/// Classic BPF. A TCP socket's filter sees each packet from its TCP header on.
const DROP_SYN: [SockFilter; 4] = [
    SockFilter::new(0x30, 0, 0, 13),       // ldb [13], the flags
    SockFilter::new(0x45, 0, 1, 0x02),     // jset SYN
    SockFilter::new(0x06, 0, 0, 0),        // ret: drop it
    SockFilter::new(0x06, 0, 0, u32::MAX), // ret: keep all of it
];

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

/// Lets no further connection into the listener's queue, for good.
///
/// Closing a listener resets what is queued, and such a client cannot tell whether its request was read.
/// A client that comes after this repeats its SYN in a second, and is then refused with nothing sent.
pub async fn stop_handshakes(listener: &TcpListener) {
    match SockRef::from(listener).attach_filter(&DROP_SYN) {
        Ok(()) => tokio::time::sleep(HANDSHAKE_TIME).await,
        Err(error) => tracing::debug!("cannot hold back new connections: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_queued_connection_still_works_and_a_later_one_is_refused_before_it_can_send() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut early = TcpStream::connect(address).await.unwrap();
        stop_handshakes(&listener).await;
        let mut late = std::pin::pin!(TcpStream::connect(address));
        assert!(tokio::time::timeout(Duration::from_millis(100), &mut late).await.is_err());

        let (mut accepted, _) = listener.accept().await.unwrap();
        drop(listener);
        early.write_u8(7).await.unwrap();
        assert_eq!(accepted.read_u8().await.unwrap(), 7);
        assert_eq!(late.await.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    }
}
