//! How `tollhouse run` passes its sandbox's listener to a running gateway.
//!
//! It connects to a socket in the state folder and sends the listener with a fresh token. The
//! gateway serves that listener as the token's actor for as long as the connection stays open,
//! so the identity lasts exactly as long as the run.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::Settings;
use super::handover::send_socket;

pub const SERVING: &str = "serving\n";

/// A run's end, attached until it is dropped.
pub struct Attachment(BufReader<UnixStream>);

/// Replicas may share a state folder, but not an address.
pub fn socket(config: &Settings) -> PathBuf {
    config.state.join(format!("attach-{}", config.gateway))
}

/// A socket's path may have only 107 bytes, so this reaches it through its open folder.
pub fn at_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    open(&short.join(path.file_name().unwrap_or_default()))
}

impl Attachment {
    /// Fails if no gateway runs with this config.
    pub fn connect(config: &Settings) -> io::Result<Self> {
        let stream =
            at_short_path(&socket(config), |path| std::os::unix::net::UnixStream::connect(path))?;
        stream.set_nonblocking(true)?;
        Ok(Self(BufReader::new(UnixStream::from_std(stream)?)))
    }

    pub async fn send_listener(&mut self, listener: BorrowedFd<'_>, token: &str) -> io::Result<()> {
        send_socket(self.0.get_ref().as_fd(), listener)?;
        self.0.write_all(format!("{token}\n").as_bytes()).await?;
        let mut answer = String::new();
        self.0.read_line(&mut answer).await?;
        if answer == SERVING { Ok(()) } else { Err(io::Error::other(answer)) }
    }

    /// Resolves when the gateway has gone.
    pub async fn disconnected(&mut self) {
        let _ = self.0.read_u8().await;
    }
}
