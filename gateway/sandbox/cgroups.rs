//! Caps on a run's memory and processes, by control groups of either version.

use std::path::{Path, PathBuf};
use std::{fs, io};

use miette::{Result, miette};
use rustix::process::Pid;

use super::AgentConfig;

const ROOT: &str = "/sys/fs/cgroup";

/// A run's own groups, which must be removed after it.
#[derive(Default)]
pub struct Cgroups(pub Vec<PathBuf>);

impl Cgroups {
    /// Puts the process under the agent's caps, or fails.
    pub fn cap(agent: &AgentConfig, pid: Pid) -> Result<Self> {
        let memory = agent.memory.map(|size| ("memory", "memory", size.0 as u64));
        let processes = agent.processes.map(|most| ("processes", "pids", most.get().into()));
        let caps = Vec::from_iter(memory.into_iter().chain(processes));
        let controllers = Vec::from_iter(caps.iter().map(|(_, controller, _)| *controller));
        let mut groups = Self::default();
        let name = format!("tollhouse-{}", crate::base::random::random_id::<12>());
        for (key, controller, limit) in caps {
            let capped = parent(controller, &controllers).and_then(|parent| {
                let group = parent.join(&name);
                if !groups.0.contains(&group) {
                    fs::create_dir(&group)?;
                    groups.0.push(group.clone());
                }
                set_limit(&group, controller, limit)?;
                fs::write(group.join("cgroup.procs"), pid.to_string())
            });
            if let Err(error) = capped {
                groups.remove();
                return Err(miette!(
                    help = "Start it under `systemd-run --user --scope`, or remove the cap.",
                    "this host does not let the cap on `{key}` be enforced: {error}"
                ));
            }
        }
        Ok(groups)
    }

    /// A group that still has a process stays.
    pub fn remove(&self) {
        self.0.iter().for_each(|group| drop(fs::remove_dir(group)));
    }
}

/// The group below which one with this controller can be made.
fn parent(controller: &str, all: &[&str]) -> io::Result<PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let path_for = |wanted: &str| {
        own.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|it| it == wanted).then_some(path)
        })
    };
    if let Some(path) = path_for(controller) {
        return Ok(Path::new(ROOT).join(controller).join(path));
    }
    // In version 2 a group with processes cannot hand controllers down, so this looks above it.
    let own = Path::new(ROOT).join(path_for("").ok_or(io::ErrorKind::NotFound)?);
    let hands_down = |group: &&Path| {
        let enabled = fs::read_to_string(group.join("cgroup.subtree_control")).unwrap_or_default();
        all.iter().all(|wanted| enabled.split_whitespace().any(|it| it == *wanted))
    };
    let found = own.ancestors().take_while(|group| group.starts_with(ROOT)).find(hands_down);
    found.map(Path::to_owned).ok_or_else(|| io::Error::other("no control group offers it"))
}

fn set_limit(group: &Path, controller: &str, limit: u64) -> io::Result<()> {
    // Swap counts too, where the kernel accounts for it.
    let (file, swap) = match controller {
        "pids" => ("pids.max", None),
        _ if group.join("memory.max").exists() => ("memory.max", Some(("memory.swap.max", 0))),
        _ => ("memory.limit_in_bytes", Some(("memory.memsw.limit_in_bytes", limit))),
    };
    let swap = swap.filter(|(file, _)| group.join(file).exists());
    let mut limits = [(file, limit)].into_iter().chain(swap);
    limits.try_for_each(|(file, limit)| fs::write(group.join(file), limit.to_string()))
}
