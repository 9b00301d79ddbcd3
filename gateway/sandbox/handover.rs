//! Passing a sandbox's sockets to whoever will serve them, before its command starts.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Pid;
use tempfile::TempDir;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use crate::net::capture::Capture;

pub(super) const SOCKET: &str = "handover";
pub(super) const MAX_SOCKETS: usize = 128;

/// Every way out of one sandbox.
pub struct Sockets {
    pub proxy: TcpListener,
    pub capture: Capture,
}

/// The outer end, in a private folder that lasts as long as this does.
pub struct Handover {
    folder: TempDir,
    socket: UnixListener,
}

/// A sandbox that is set up, and whose command waits to be let go.
pub struct Waiting {
    pub pid: Pid,
    stream: UnixStream,
}

impl Handover {
    pub(super) fn new() -> io::Result<Self> {
        let mut folder = tempfile::Builder::new();
        let folder =
            folder.permissions(PermissionsExt::from_mode(0o700)).prefix("tollhouse-").tempdir()?;
        let socket = super::attach::at_short_path(&folder.path().join(SOCKET), |path| {
            UnixListener::bind(path)
        })?;
        Ok(Self { folder, socket })
    }

    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// It accepts once, before any of the agent's code runs.
    pub async fn receive(self) -> io::Result<(Sockets, Waiting)> {
        let (stream, _) = self.socket.accept().await?;
        drop(self);
        let pid =
            stream.peer_cred()?.pid().and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
        let sockets = Sockets::receive(&stream).await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((sockets, Waiting { pid, stream }))
    }
}

impl Waiting {
    /// If this is dropped instead, the command never starts.
    pub async fn let_go(mut self) -> io::Result<()> {
        self.stream.write_all(b"+").await
    }
}

impl Sockets {
    /// Sends one byte, with the sockets if there are any.
    pub(super) fn send(sockets: Option<&Self>, to: BorrowedFd<'_>) -> io::Result<()> {
        let descriptors = sockets.into_iter().flat_map(|Self { proxy, capture }| {
            let listeners = capture.listeners.iter().map(AsFd::as_fd);
            [proxy.as_fd(), capture.resolver.as_fd()].into_iter().chain(listeners)
        });
        let descriptors = Vec::from_iter(descriptors);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(to, &[IoSlice::new(b"+")], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub(super) async fn receive(from: &UnixStream) -> io::Result<Option<Self>> {
        let receive = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut byte = [0];
            let data = &mut [IoSliceMut::new(&mut byte)];
            rustix::net::recvmsg(from, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            Ok(control.drain().find_map(|message| {
                let RecvAncillaryMessage::ScmRights(mut descriptors) = message else { return None };
                let proxy = descriptors.next()?.into();
                Some(Self { proxy, capture: Capture::from_descriptors(descriptors)? })
            }))
        };
        from.async_io(Interest::READABLE, receive).await
    }
}
