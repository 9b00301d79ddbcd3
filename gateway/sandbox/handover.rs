//! Passing a sandbox's listening socket to whoever will serve it.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Pid;
use tempfile::TempDir;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

pub(super) const SOCKET: &str = "handover";

/// The outer end, in a private folder that lasts as long as this does.
pub struct Handover {
    folder: TempDir,
    socket: Option<UnixListener>,
}

impl Handover {
    pub(super) fn new() -> io::Result<Self> {
        use std::os::unix::fs::PermissionsExt;
        let mut folder = tempfile::Builder::new();
        let folder =
            folder.permissions(PermissionsExt::from_mode(0o700)).prefix("tollhouse-").tempdir()?;
        let socket = super::attach::at_short_path(&folder.path().join(SOCKET), |path| {
            UnixListener::bind(path)
        })?;
        Ok(Self { folder, socket: Some(socket) })
    }

    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Waits for the sandbox's listener and the pid of its command. It accepts once, before any
    /// of the agent's code runs.
    pub async fn receive(&mut self) -> io::Result<(OwnedFd, Pid)> {
        let socket = self.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let (stream, _) = socket.accept().await?;
        self.socket = None;
        let pid = stream.peer_cred()?.pid().and_then(Pid::from_raw);
        Ok((receive_socket(&stream).await?, pid.ok_or(io::ErrorKind::NotFound)?))
    }
}

/// The sandbox's first step: hands out a listener, and becomes the command.
pub fn enter(port: u16, program: &OsString, arguments: &[OsString]) -> io::Result<Infallible> {
    // The namespace has only loopback, so this is every loopback address.
    let listener = std::net::TcpListener::bind(("0.0.0.0", port))?;
    rustix::net::listen(&listener, 1024)?;
    let mut outside =
        std::os::unix::net::UnixStream::connect(format!("{}/{SOCKET}", super::RUNTIME_FOLDER))?;
    send_socket(outside.as_fd(), listener.as_fd())?;
    // The outer end hangs up once it has stopped listening.
    io::copy(&mut outside, &mut io::sink())?;
    // Any terminal here is the sandbox's own, and a session leader may take it for job control.
    let _ = rustix::process::setsid();
    let streams =
        [io::stdin().as_fd().try_clone_to_owned(), io::stdout().as_fd().try_clone_to_owned()];
    for stream in streams.into_iter().flatten() {
        let _ = rustix::process::ioctl_tiocsctty(stream);
    }
    Err(std::process::Command::new(program).args(arguments).exec())
}

pub fn send_socket(to: BorrowedFd<'_>, socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let sockets = [socket];
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    rustix::net::sendmsg(to, &[IoSlice::new(b"+")], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub async fn receive_socket(from: &UnixStream) -> io::Result<OwnedFd> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let data = &mut [IoSliceMut::new(&mut byte)];
        rustix::net::recvmsg(from, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        socket.ok_or(io::ErrorKind::UnexpectedEof.into())
    };
    from.async_io(Interest::READABLE, receive).await
}
