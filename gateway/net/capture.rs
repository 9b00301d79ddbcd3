//! Catching programs that ignore the proxy variables.
//!
//! A stub resolver gives every name one address, where listeners wait. TLS or `Host` then says
//! which host was meant. The stub never asks anyone, so no name leaves by DNS.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use hickory_resolver::proto::op::{Message, MessageType};
use hickory_resolver::proto::rr::{RData, Record, RecordType};

pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// Not `127.0.0.1`, where an agent may run servers of its own.
pub const POD_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 88);
/// Many tools refuse a name with a private or reserved address. Any address will do in a sandbox,
/// which has no route out. A pod would need a privilege to take one.
pub const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 88);
pub const WEB_PORTS: [u16; 2] = [80, 443];
const TTL_SECONDS: u32 = 3600;

/// The sockets on which captured traffic arrives.
pub struct Capture {
    pub resolver: UdpSocket,
    pub listeners: Vec<TcpListener>,
}

impl Capture {
    pub fn bind(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<Self> {
        let listeners = addresses.into_iter().map(TcpListener::bind).collect::<io::Result<_>>()?;
        Ok(Self { resolver: UdpSocket::bind((RESOLVER, 53))?, listeners })
    }

    /// The resolver comes first.
    pub fn from_descriptors(mut descriptors: impl Iterator<Item = OwnedFd>) -> Option<Self> {
        let resolver = descriptors.next()?.into();
        Some(Self { resolver, listeners: descriptors.map(Into::into).collect() })
    }
}

pub fn into_async(listener: TcpListener) -> io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}

/// Answers until it is dropped.
pub async fn answer_queries(socket: UdpSocket, address: Ipv4Addr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UdpSocket::from_std(socket)?;
    let mut query = [0; 1232];
    loop {
        let (length, from) = socket.recv_from(&mut query).await?;
        if let Some(answer) = query.get(..length).and_then(|query| answer(query, address)) {
            // Whoever asked may have gone.
            let _ = socket.send_to(&answer, from).await;
        }
    }
}

/// Other types get an empty answer, so that no client tries IPv6, HTTP/3 or an encrypted hello.
fn answer(query: &[u8], address: Ipv4Addr) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    let question =
        query.queries.first().filter(|_| query.metadata.message_type == MessageType::Query)?;
    let mut answer = Message::response(query.metadata.id, query.metadata.op_code);
    answer.metadata.recursion_desired = query.metadata.recursion_desired;
    answer.metadata.recursion_available = true;
    answer.add_query(question.clone());
    if question.query_type == RecordType::A {
        let address = RData::A(address.into());
        answer.add_answer(Record::from_rdata(question.name.clone(), TTL_SECONDS, address));
    }
    answer.to_vec().ok()
}
