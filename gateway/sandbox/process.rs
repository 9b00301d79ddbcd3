//! Watching a process that is not this one's child.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe::Receiver;

/// It names one process, even after its number is used again.
pub struct Process(Receiver);

impl Process {
    pub fn new(pidfd: OwnedFd) -> io::Result<Self> {
        // Like a pipe, it becomes readable: when the process ends.
        Receiver::from_owned_fd_unchecked(pidfd).map(Self)
    }

    pub fn of(pid: Pid) -> io::Result<Self> {
        Self::new(pidfd_open(pid, PidfdFlags::NONBLOCK)?)
    }

    /// The first process of the sandbox whose waiting command is `pid`. It ends only after every
    /// other process there has.
    pub fn init_of(pid: Pid) -> io::Result<Self> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let parent =
            status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
        Self::of(parent.and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?)
    }

    pub async fn ended(&self) {
        let _ = self.0.readable().await;
    }

    pub async fn kill(&self) {
        // It fails if the process has ended already.
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
        self.ended().await;
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
