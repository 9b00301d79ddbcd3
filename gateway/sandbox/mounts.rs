//! What a sandbox sees of the file system. Everything appears at its usual path.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use miette::{Result, bail, miette};

use super::{Plan, ServerProgram, Settings, program};

const SYSTEM: [&str; 9] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/nix/store"];

/// Listed one by one, because root's sandbox could read all of `/etc`.
const ETC: &str = "alternatives ca-certificates fonts group inputrc ld.so.cache ld.so.conf \
    ld.so.conf.d localtime mime.types nsswitch.conf os-release passwd pki/ca-trust pki/tls/certs \
    protocols services ssl/certs ssl/openssl.cnf terminfo timezone";

/// Toolchains in a home folder. None of them keeps credentials.
const TOOLCHAINS: &str = ".asdf .bun/bin .cargo/bin .deno/bin .local/bin .local/share/mise \
    .local/share/pipx .local/share/uv/python .local/share/uv/tools .nvm .pyenv .rbenv .rustup \
    .volta go/bin";

/// In order of precedence at one path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Scratch,
    Read,
    Write,
    /// Read-only, even inside a writable folder.
    Locked,
    Hidden,
}

/// Ordered so that a folder is mounted before what lies in it. Paths have no links in them.
#[derive(Default)]
struct Tree {
    mounts: BTreeMap<PathBuf, Access>,
    links: BTreeMap<PathBuf, PathBuf>,
}

/// The gateway's files that lie in a folder that the sandbox sees, each with its inode.
pub struct Masks(Vec<(PathBuf, Option<u64>)>);

pub(super) fn arguments(config: &Settings, plan: &Plan) -> Result<(Vec<OsString>, Masks)> {
    let mut tree = Tree::default();
    let home = std::env::home_dir().filter(|home| home.is_absolute() && home.parent().is_some());
    for scratch in ["/tmp", "/var/tmp"].map(PathBuf::from).into_iter().chain(home.clone()) {
        tree.mounts.insert(scratch.canonicalize().unwrap_or(scratch), Access::Scratch);
    }
    // A server's folder need not be granted. It is then empty, and its paths still resolve.
    tree.mounts.insert(plan.folder.canonicalize().unwrap_or(plan.folder.clone()), Access::Scratch);

    let writable: Vec<_> = plan.write.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let replaceable = |path: &Path| {
        let parent = path.parent().and_then(|parent| parent.canonicalize().ok());
        parent.is_some_and(|parent| writable.iter().any(|folder| parent.starts_with(folder)))
    };
    let planted = |path: &Path| {
        path.ancestors().find(|step| step.is_symlink() && replaceable(step)).map(Path::to_owned)
    };

    let write = plan.write.iter().map(|path| (path, Access::Write));
    for (path, access) in write.chain(plan.read.iter().map(|path| (path, Access::Locked))) {
        if let Some(link) = planted(path) {
            return Err(replaceable_link(&link));
        }
        if !tree.show(path, access) {
            bail!(help = "Create it, or remove the grant.", "{} does not exist", path.display());
        }
    }
    let etc = ETC.split_whitespace().map(|name| Path::new("/etc").join(name));
    let toolchains =
        home.iter().flat_map(|home| TOOLCHAINS.split_whitespace().map(|t| home.join(t)));
    let untrusted = |path: &Path| planted(path).is_some() || replaceable(path);
    let programs = program::installations(&plan.command, &plan.folder, untrusted);
    for path in SYSTEM.map(PathBuf::from).into_iter().chain(etc).chain(toolchains).chain(programs) {
        if !untrusted(&path) {
            tree.show(&path, Access::Read);
        }
    }

    // Code that the gateway runs outside this sandbox may be read, but not changed.
    let code = gateways_code(config, replaceable)?.into_iter().map(|path| (path, Access::Locked));
    // Other sandboxes' grants stay writable here, but cannot be swapped for a link.
    let grants = granted(config).map(|path| (path, Access::Write));
    let mut masks = Vec::new();
    for (path, access) in
        grants.chain(code).chain(private(config).into_iter().map(|path| (path, Access::Hidden)))
    {
        if let Some(link) = planted(&path) {
            return Err(replaceable_link(&link));
        }
        match path.canonicalize() {
            Ok(real) if tree.protect(&real, access) => masks.push((real.clone(), inode(&real))),
            Err(_) if path.ancestors().any(replaceable) => bail!(
                help = "Create it first, or keep it outside the sandbox's writable folders.",
                "the gateway relies on {}, which does not exist, so the sandbox could create it",
                path.display()
            ),
            _ => {}
        }
    }
    Ok((tree.arguments(), Masks(masks)))
}

/// Every path that the config gives to any sandbox.
fn granted(config: &Settings) -> impl Iterator<Item = PathBuf> {
    let servers = config.servers.iter().filter_map(|server| server.grants.as_ref());
    let servers = servers.flat_map(|grants| grants.read.iter().chain(&grants.write));
    servers.chain(&config.agent_mounts).map(|mount| mount.resolve(&config.file))
}

/// This binary and the MCP servers' programs. It fails if locking them would not be enough.
fn gateways_code(config: &Settings, replaceable: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let mut code = Vec::from_iter(std::env::current_exe());
    for ServerProgram { name, command, grants } in &config.servers {
        let command: Vec<_> = command.iter().map(OsString::from).collect();
        if grants.is_none()
            && program::loads_code_from(&command, config.file.folder(), &replaceable)
        {
            bail!(
                help = "Give that server a `sandbox`, or keep it and the config outside the sandbox's writable folders.",
                "the MCP server {name} runs unconfined, and could load code that the sandbox writes"
            );
        }
        code.extend(program::installations(&command, config.file.folder(), |_| false));
        if !command.is_empty() {
            // A program or an interpreter planted on the PATH would run in its place.
            let path = std::env::var_os("PATH").unwrap_or_default();
            code.extend(
                std::env::split_paths(&path).map(|folder| config.file.folder().join(folder)),
            );
        }
    }
    Ok(code)
}

/// The state, the policies, the config and every file that it names.
fn private(config: &Settings) -> Vec<PathBuf> {
    let mut paths =
        vec![config.state.clone(), config.policies.clone(), config.file.path().to_owned()];
    paths.extend(config.named_files.iter().cloned());
    // A policy may be a link to somewhere else.
    let mut folders = vec![config.policies.clone()];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folders.push(entry.path()),
                Ok(kind) if kind.is_symlink() => paths.extend(entry.path().canonicalize()),
                _ => {}
            }
        }
    }
    paths
}

fn replaceable_link(link: &Path) -> miette::Report {
    miette!(
        help = "Name the link's target instead, or move the link out of the writable folders.",
        "the gateway relies on the link {}, which a sandbox could point elsewhere",
        link.display()
    )
}

fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|metadata| metadata.ino())
}

impl Tree {
    /// The nearest mount at or above `path`.
    fn covering<'a>(&self, path: &'a Path) -> Option<(&'a Path, Access)> {
        path.ancestors().find_map(|above| Some((above, *self.mounts.get(above)?)))
    }

    fn shows(&self, path: &Path) -> bool {
        self.covering(path).is_some_and(|(_, access)| access != Access::Scratch)
    }

    fn set(&mut self, path: &Path, access: Access) {
        let standing = self.mounts.entry(path.to_owned()).or_insert(access);
        *standing = access.max(*standing);
    }

    /// Mounts `path`, with the links that lead to it. Returns whether it exists.
    fn show(&mut self, path: &Path, access: Access) -> bool {
        let Ok(real) = path.canonicalize() else { return false };
        for link in path.ancestors().filter(|step| step.is_symlink()) {
            let parent = link.parent().and_then(|parent| parent.canonicalize().ok());
            if let (Some(parent), Some(name), Ok(target)) =
                (parent, link.file_name(), link.canonicalize())
            {
                self.links.insert(parent.join(name), target);
            }
        }
        let already_written = self.mounts.get(&real) == Some(&Access::Write);
        if access == Access::Write
            || !already_written && (access == Access::Locked || !self.shows(&real))
        {
            self.set(&real, access);
        }
        true
    }

    /// Pins, locks or hides `path` if the sandbox would otherwise have it. Returns whether it did.
    fn protect(&mut self, path: &Path, access: Access) -> bool {
        if access == Access::Hidden {
            self.mounts.retain(|inner, _| inner == path || !inner.starts_with(path));
        }
        match self.covering(path) {
            Some((top, Access::Write)) if top == path && access == Access::Write => return false,
            // A mount point cannot be renamed, but a folder above it could, unless it is one too.
            Some((top, Access::Write)) => {
                for between in path.ancestors().skip(1).take_while(|step| step.starts_with(top)) {
                    self.set(between, Access::Write);
                }
            }
            Some((_, Access::Read | Access::Locked)) if access == Access::Hidden => {}
            _ => return false,
        }
        self.set(path, access);
        true
    }

    fn arguments(&self) -> Vec<OsString> {
        let mut arguments = Vec::<OsString>::new();
        let mut add = |flags: &[&str], paths: &[&Path]| {
            arguments
                .extend(flags.iter().map(OsString::from).chain(paths.iter().map(OsString::from)));
        };
        for (path, access) in &self.mounts {
            match access {
                Access::Scratch if path.parent().is_some_and(|parent| self.shows(parent)) => {}
                Access::Scratch => add(&["--tmpfs"], &[path]),
                Access::Read | Access::Locked => add(&["--ro-bind"], &[path, path]),
                Access::Write => add(&["--bind"], &[path, path]),
                Access::Hidden if path.is_dir() => {
                    add(&["--perms", "0000", "--tmpfs"], &[path]);
                    add(&["--remount-ro"], &[path]);
                }
                // Devices are off on this mount, so opening it fails rather than reads as empty.
                Access::Hidden => add(&["--ro-bind", "/dev/null"], &[path]),
            }
        }
        for (link, target) in self.links.iter().filter(|(link, _)| !self.shows(link)) {
            add(&["--symlink"], &[target, link]);
        }
        add(&["--proc", "/proc", "--dev", "/dev"], &[]);
        arguments
    }
}

impl Masks {
    /// Resolves when a protected file has been replaced from outside, as editors do on saving.
    /// The kernel then drops the mount that covered it, so the sandbox must be ended.
    pub async fn uncovered(&self) -> &Path {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        loop {
            if let Some((path, _)) = self.0.iter().find(|(path, before)| inode(path) != *before) {
                return path;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
