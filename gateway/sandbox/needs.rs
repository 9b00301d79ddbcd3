//! What a confined server needs, and what it shows that it lacks.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use super::Grants;
use crate::base::config::ConfigFile;

/// What a sandbox has anyway, or a stack trace names.
const SYSTEM: [&str; 10] =
    ["/bin", "/dev", "/etc", "/lib", "/lib64", "/opt", "/proc", "/run", "/sys", "/usr"];
const CODE: [&str; 4] = ["node_modules", "site-packages", "bin", "lib"];

/// One grant.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Read(PathBuf),
    Write(PathBuf),
    /// As `hosts` spells it.
    Host(String),
}

impl Need {
    /// Its key in `sandbox`, and its entry there.
    pub fn setting(&self) -> (&'static str, String) {
        match self {
            Self::Read(path) => ("read", path.display().to_string()),
            Self::Write(path) => ("write", path.display().to_string()),
            Self::Host(host) => ("hosts", host.clone()),
        }
    }

    /// The paths of the host that a server names in its complaints.
    pub fn in_output<'a>(lines: impl Iterator<Item = &'a str>) -> BTreeSet<Self> {
        let mut needs = BTreeSet::new();
        for line in lines {
            let is_write =
                line.contains("EROFS") || line.to_lowercase().contains("read-only file system");
            let words = line.split(|c: char| c.is_whitespace() || "'\"`,:;()[]".contains(c));
            for path in
                words.map(|word| Path::new(word.trim_end_matches('.'))).filter(|it| is_data(it))
            {
                let folder = path.ancestors().find(|step| step.is_dir()).filter(|it| is_data(it));
                needs.extend(match is_write {
                    true => folder.map(|folder| Self::Write(folder.into())),
                    false => path.exists().then(|| Self::Read(path.into())),
                });
            }
        }
        needs
    }
}

fn is_data(path: &Path) -> bool {
    let is_scratch = ["/tmp", "/var/tmp"].map(Path::new).contains(&path)
        || std::env::home_dir().is_some_and(|home| home.starts_with(path));
    path.is_absolute()
        && path.parent().is_some()
        && !is_scratch
        && !SYSTEM.iter().any(|system| path.starts_with(system))
        && !path.iter().any(|step| CODE.iter().any(|code| step == *code))
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (key, entry) = self.setting();
        write!(f, "sandbox.{key} = [{entry:?}]")
    }
}

impl Grants {
    pub fn covers(&self, need: &Need, config: &ConfigFile) -> bool {
        let has = |mounts: &[super::Mount], path: &Path| {
            let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
            mounts.iter().any(|mount| real(path).starts_with(real(&mount.resolve(config))))
        };
        match need {
            Need::Read(path) => has(&self.read, path) || has(&self.write, path),
            Need::Write(path) => has(&self.write, path),
            Need::Host(name) => {
                let (host, port) = name.rsplit_once(':').unwrap_or((name, "443"));
                let address = host.parse().ok().zip(port.parse().ok());
                self.hosts.iter().any(|grant| {
                    address
                        .as_ref()
                        .map_or(grant.is_any(), |(host, port)| grant.covers(host, *port))
                })
            }
        }
    }
}
