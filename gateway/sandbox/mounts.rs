//! What a sandbox sees of the file system.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use miette::{Result, bail, miette};

use super::server_code::gateways_code;
use super::tree::{Access, Tree};
use super::{Occupant, Plan, Settings, host_files, program};
use crate::workspace::{Mounted, git};

/// The files under mounts that the sandbox must never get at.
pub struct Masks(Vec<Mounted>);

impl Masks {
    /// Resolves when one has been replaced from outside, as editors do on saving. The kernel then
    /// drops the mount that covered it, so the sandbox must be ended.
    pub async fn uncovered(&self) -> &Path {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        loop {
            if let Some(mask) = self.0.iter().find(|mask| !mask.is_intact()) {
                return &mask.path;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// The sockets that a grant names, which may be connected to.
pub(super) fn granted_sockets(plan: &Plan) -> Vec<PathBuf> {
    let grants = plan.read.iter().chain(&plan.write).filter_map(|path| path.canonicalize().ok());
    grants.filter(|path| path.metadata().is_ok_and(|it| it.file_type().is_socket())).collect()
}

/// `cover_sockets` is for a sandbox that nothing else keeps from the host's Unix sockets.
pub(super) fn arrange(
    config: &Settings,
    plan: &Plan,
    cover_sockets: bool,
) -> Result<(Tree, Masks)> {
    let mut tree = Tree::default();
    let home = std::env::home_dir().filter(|home| home.is_absolute() && home.parent().is_some());
    for scratch in ["/tmp", "/var/tmp"].map(PathBuf::from).into_iter().chain(home.clone()) {
        tree.set(&scratch.canonicalize().unwrap_or(scratch), Access::Scratch);
    }
    // A server's folder need not be granted. It is then empty, and its paths still resolve.
    tree.set(&plan.folder.canonicalize().unwrap_or(plan.folder.clone()), Access::Scratch);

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

    let untrusted = |path: &Path| planted(path).is_some() || replaceable(path);
    // Code that the gateway runs outside this sandbox may be read, but not changed.
    let code = gateways_code(config, plan, &writable)?;
    // So a server's own program can be followed, even inside a folder that it writes.
    let is_locked = |path: &Path| {
        matches!(plan.occupant, Occupant::Server) && code.iter().any(|it| path.starts_with(it))
    };
    let programs =
        program::installations(&plan.command, &plan.folder, |it| untrusted(it) && !is_locked(it));
    let programs = programs
        .into_iter()
        .flat_map(|it| if untrusted(&it) { Vec::new() } else { program::needed_parts(it) });
    for path in host_files::shown(home.as_deref(), plan.occupant).into_iter().chain(programs) {
        if !untrusted(&path) {
            tree.show(&path, Access::Read);
        }
    }

    let protection = &plan.protection;
    for path in &protection.locked {
        tree.protect(path, Access::Locked);
    }
    for folder in protection.git_configs.iter().filter_map(|config| config.parent()) {
        tree.protect(folder, Access::Write);
    }

    let code = code.into_iter().map(|path| (path, Access::Locked));
    // Other sandboxes' grants stay writable here, but cannot be swapped for a link.
    let grants = granted(config).map(|path| (path, Access::Write));
    // git cannot add anything beside a tracked file that it cannot read, and shows it anyway.
    let is_in_git = |path: &PathBuf| {
        path == config.file.path()
            && replaceable(path)
            && !config.holds_secret(path)
            && git::has_content_of(path)
    };
    let private = config.private_paths().into_iter().chain(protection.hidden.iter().cloned());
    let private = private.map(|path| {
        let access = if is_in_git(&path) { Access::Locked } else { Access::Hidden };
        (path, access)
    });
    // It must exist in order to be hidden. A failure is reported below.
    if replaceable(&config.state) {
        let _ = DirBuilder::new().mode(0o700).create(&config.state);
    }
    let mut masks = protection.secret_files.clone();
    for (path, access) in grants.chain(code).chain(private) {
        if let Some(link) = planted(&path) {
            return Err(replaceable_link(&link));
        }
        match path.canonicalize() {
            Ok(real) if access == Access::Hidden => {
                let is_secret = || config.holds_secret(&path);
                masks.extend(hide(&mut tree, real, &plan.folder, is_secret)?);
            }
            Ok(real) if tree.protect(&real, access) => masks.push(real),
            Err(_) if path.ancestors().any(replaceable) => bail!(
                help = "Create it first, or keep it outside the sandbox's writable folders.",
                "the gateway relies on {}, which does not exist, so the sandbox could create it",
                path.display()
            ),
            _ => {}
        }
    }
    let is_granted = |real: &PathBuf| {
        plan.read.iter().chain(&plan.write).any(|it| it.canonicalize().is_ok_and(|it| it == *real))
    };
    let mut unwanted = Vec::from_iter(host_files::credentials(home.as_deref()));
    if cover_sockets {
        unwanted
            .extend(host_files::sockets().into_iter().chain(protection.sockets.iter().cloned()));
    }
    for real in unwanted.iter().filter_map(|it| it.canonicalize().ok()).filter(|it| !is_granted(it))
    {
        masks.extend(hide(&mut tree, real, &plan.folder, || false)?);
    }
    Ok((tree, Masks(masks.into_iter().map(Mounted::new).collect())))
}

/// Gives what must be watched, if anything.
///
/// A mount over a file is dropped when the file is replaced from outside. So wherever it can be,
/// the file is left out of its folder instead, which then takes no new entries.
fn hide(
    tree: &mut Tree,
    path: PathBuf,
    working_folder: &Path,
    is_secret: impl Fn() -> bool,
) -> Result<Option<PathBuf>> {
    let Some(folder) = path.parent() else { return Ok(None) };
    let access = tree.access(folder);
    if access != Some(Access::Write) && tree.leave_out(&path) {
        return Ok(None);
    }
    if access.is_none() || !is_secret() {
        return Ok(tree.protect(&path, Access::Hidden).then_some(path));
    }
    if working_folder.starts_with(folder) || !tree.leave_out(&path) {
        bail!(
            help = "Move it to a folder of its own, or out of the sandbox's folders. In the config, write secrets as ${{VARIABLES}}.",
            "{} holds a secret, and could not be kept hidden if it were replaced during the run",
            path.display()
        );
    }
    Ok(Some(folder.into()))
}

/// Every path that the config gives to any sandbox.
fn granted(config: &Settings) -> impl Iterator<Item = PathBuf> {
    let servers = config.servers.iter().filter_map(|server| server.grants.as_ref());
    let servers = servers.flat_map(|grants| grants.read.iter().chain(&grants.write));
    servers.chain(&config.agent_mounts).map(|mount| mount.resolve(&config.file))
}

fn replaceable_link(link: &Path) -> miette::Report {
    miette!(
        help = "Name the link's target instead, or move the link out of the writable folders.",
        "the gateway relies on the link {}, which a sandbox could point elsewhere",
        link.display()
    )
}
