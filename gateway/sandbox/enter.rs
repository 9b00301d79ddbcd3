//! A sandbox's first process. It sets up what bubblewrap cannot, gives up the privileges that
//! this took, and becomes the command.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, path_beneath_rules,
};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree};
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use super::RUNTIME_FOLDER;
use super::handover::{SOCKET, Sockets};
use crate::net::capture::Capture;

/// The command's variables come under this prefix, so that none of them, such as
/// `LD_PRELOAD`, acts on bubblewrap or on this process.
pub(super) const VARIABLE_PREFIX: &str = "TOLLHOUSE_SET_";
pub(super) const GIT_COPIES: &str = "/run/tollhouse/git";

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub(super) port: u16,
    pub(super) captured: BTreeSet<SocketAddr>,
    /// Each is covered by a link to its namesake, by number, in [`GIT_COPIES`].
    pub(super) git_configs: Vec<PathBuf>,
    /// The only Unix sockets of the host that may be connected to. `None` leaves that to mounts.
    pub(super) sockets: Option<Vec<PathBuf>>,
    pub(super) home: super::Home,
}

/// Whether the kernel's Landlock can keep a sandbox from the host's Unix sockets.
pub(super) fn can_restrict_sockets() -> bool {
    strict_ruleset().handle_access(AccessFs::ResolveUnix).is_ok()
}

fn strict_ruleset() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

impl Setup {
    /// Returns once the command may start.
    pub fn carry_out(&self) -> io::Result<()> {
        let options = c"newinstance,ptmxmode=0666,mode=620";
        mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
        for (number, config) in self.git_configs.iter().enumerate() {
            cover_with_link(config, number)?;
        }
        // The namespace has only loopback, so this is every loopback address.
        let proxy = TcpListener::bind(("0.0.0.0", self.port))?;
        for address in BTreeSet::from_iter(self.captured.iter().map(SocketAddr::ip)) {
            if let IpAddr::V4(address) = address
                && !address.is_loopback()
            {
                add_to_loopback(address)?;
            }
        }
        let sockets = Sockets { proxy, capture: Capture::bind(self.captured.iter().copied())? };
        let mut outside = UnixStream::connect(format!("{RUNTIME_FOLDER}/{SOCKET}"))?;
        drop_capabilities()?;
        self.home.reset()?;
        if let Some(granted) = &self.sockets {
            restrict_sockets(granted).map_err(io::Error::other)?;
        }
        Sockets::send(Some(&sockets), outside.as_fd())?;
        outside.read_exact(&mut [0])
    }
}

/// `ip address add`, as rtnetlink(7) has it. If it fails, so does binding the address.
fn add_to_loopback(address: Ipv4Addr) -> io::Result<()> {
    const RTM_NEWADDR: u16 = 20;
    const REQUEST_AND_CREATE: u16 = 0x401;
    const IFA_LOCAL: u16 = 2;
    const LOOPBACK_INDEX: u32 = 1;
    let header = [
        &32u32.to_ne_bytes()[..],
        &RTM_NEWADDR.to_ne_bytes(),
        &REQUEST_AND_CREATE.to_ne_bytes(),
        &[0; 8],
    ];
    // IPv4, a prefix of 32 bits, no flags and global scope.
    let interface = [[2, 32, 0, 0], LOOPBACK_INDEX.to_ne_bytes()];
    let attribute = [&8u16.to_ne_bytes()[..], &IFA_LOCAL.to_ne_bytes(), &address.octets()];
    let kernel = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::io::write(kernel, &[header.concat(), interface.concat(), attribute.concat()].concat())?;
    Ok(())
}

/// git replaces its config by renaming, which a mount forbids. But it follows a link first.
fn cover_with_link(config: &Path, number: usize) -> io::Result<()> {
    let link = format!("/dev/.link-{number}");
    std::os::unix::fs::symlink(format!("{GIT_COPIES}/{number}"), &link)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let tree = open_tree(CWD, &link, flags)?;
    Ok(move_mount(tree, "", CWD, config, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn drop_capabilities() -> io::Result<()> {
    for capability in thread::capabilities(None)?.permitted.iter() {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    thread::clear_ambient_capability_set()?;
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(thread::set_capabilities(None, sets)?)
}

/// Sockets that the sandbox makes itself stay open to it.
fn restrict_sockets(granted: &[PathBuf]) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    strict_ruleset()
        .handle_access(AccessFs::ResolveUnix | AccessFs::Refer)?
        .create()?
        // Otherwise no file could be moved to another folder.
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?
        .add_rules(path_beneath_rules(granted, AccessFs::ResolveUnix))?
        .restrict_self()?;
    Ok(())
}

/// Returns only if the command cannot start.
pub fn exec(program: &OsString, arguments: &[OsString]) -> io::Error {
    // Any terminal here is the sandbox's own, and a session leader may take it for job control.
    let _ = rustix::process::setsid();
    let _ = rustix::process::ioctl_tiocsctty(io::stdin());
    let _ = rustix::process::ioctl_tiocsctty(io::stdout());
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(VARIABLE_PREFIX)?.to_owned(), value))
    });
    let folder = std::env::var_os("PWD").map(|folder| ("PWD", folder));
    Command::new(program).args(arguments).env_clear().envs(folder).envs(variables).exec()
}
