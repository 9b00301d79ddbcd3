//! A TCP relay in front of an upstream, by which a test makes the network fail.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

pub struct Wire {
    /// Bound and not listening, so that the port stays ours while it refuses connections.
    reserved: TcpSocket,
    upstream: SocketAddr,
    /// While this is set, what the upstream sends is thrown away.
    pub muted: Arc<AtomicBool>,
    accepted: Arc<AtomicUsize>,
    listener: Mutex<Option<(JoinHandle<()>, OwnedFd)>>,
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Wire {
    pub fn to(upstream: SocketAddr) -> Self {
        // Sockets with SO_REUSEPORT may be given one port twice, so each wire has its own address.
        let [high, low] = upstream.port().to_be_bytes();
        let wire = Self {
            reserved: bind(([127, 255, high, low], 0).into()),
            upstream,
            muted: Arc::default(),
            accepted: Arc::default(),
            listener: Mutex::default(),
        };
        wire.open();
        wire
    }

    pub fn address(&self) -> SocketAddr {
        self.reserved.local_addr().unwrap()
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::SeqCst)
    }

    pub fn open(&self) {
        let listener = bind(self.address()).listen(64).unwrap();
        let socket = listener.as_fd().try_clone_to_owned().unwrap();
        let upstream = self.upstream;
        let muted = self.muted.clone();
        let accepted = self.accepted.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((gateway, _)) = listener.accept().await {
                accepted.fetch_add(1, Ordering::SeqCst);
                connections.spawn(relay(gateway, upstream, muted.clone()));
            }
        });
        *self.listener.lock() = Some((task, socket));
    }

    /// Drops every connection, and refuses new ones.
    pub async fn close(&self) {
        let (task, socket) = self.listener.lock().take().unwrap();
        task.abort();
        task.await.unwrap_err();
        // A process that another test is starting has a copy, which would go on listening.
        rustix::net::shutdown(socket, rustix::net::Shutdown::Both).unwrap();
    }
}

async fn relay(mut gateway: TcpStream, upstream: SocketAddr, muted: Arc<AtomicBool>) {
    let mut upstream = TcpStream::connect(upstream).await.unwrap();
    let (mut from_gateway, mut to_gateway) = gateway.split();
    let (mut from_upstream, mut to_upstream) = upstream.split();
    let replies = async {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(length @ 1..) = from_upstream.read(&mut buffer).await {
            let is_muted = muted.load(Ordering::SeqCst);
            if !is_muted && to_gateway.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        _ = tokio::io::copy(&mut from_gateway, &mut to_upstream) => {}
        () = replies => {}
    }
}
