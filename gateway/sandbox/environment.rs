//! The variables and small files that send a sandbox's tools to the gateway.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

use super::{RUNTIME_FOLDER, Settings};

pub type Variables = BTreeMap<OsString, OsString>;

pub(super) const CA_FILE: &str = "ca.pem";
pub(super) const HOSTS_FILE: &str = "hosts";

/// Another loopback address, for when `127.0.0.1` has to mean the gateway's machine.
const SPARE_LOOPBACK: &str = "127.0.0.87";

const INHERITED_VARIABLES: [&str; 11] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "TERM",
    "COLORTERM",
    "NO_COLOR",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "TZ",
];

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];

const CA_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// The few of this process's variables that a sandbox keeps, and those that `also` names.
pub fn inherited(also: &[String]) -> Variables {
    let names = INHERITED_VARIABLES.into_iter().chain(also.iter().map(String::as_str));
    names.filter_map(|name| Some((name.into(), std::env::var_os(name)?))).collect()
}

/// The user's name for commits, since `~/.gitconfig` may hold credentials and stays outside.
pub fn git_identity() -> Variables {
    let mut variables = Variables::new();
    for (key, part) in [("user.name", "NAME"), ("user.email", "EMAIL")] {
        // Not by PATH, which may lead through a folder that an agent has written to.
        let asked = std::process::Command::new("/usr/bin/git")
            .args(["config", "--global", "--includes", "--get", key])
            .output();
        if let Some(answer) = asked.ok().filter(|answer| answer.status.success()) {
            let value = String::from_utf8_lossy(&answer.stdout);
            let roles = ["AUTHOR", "COMMITTER"];
            variables.extend(
                roles.map(|role| (format!("GIT_{role}_{part}").into(), value.trim().into())),
            );
        }
    }
    variables
}

/// The gateway's port inside is the one outside, so that a client's settings serve in both.
pub(super) fn port(config: &Settings) -> u16 {
    Some(config.gateway.port()).filter(|port| *port >= 1024).unwrap_or(8700)
}

pub(super) fn routing(config: &Settings) -> Vec<(&'static str, String)> {
    // Loopback names mean the sandbox's own servers, unless the operator has let them out.
    let mut local = vec!["localhost", "127.0.0.1", "::1"];
    local.retain(|name| !config.egress.reaches_host(name));
    let address = if local.contains(&"127.0.0.1") { "127.0.0.1" } else { SPARE_LOOPBACK };
    let url = format!("http://{address}:{}", port(config));
    let direct = [local, vec![SPARE_LOOPBACK]].concat().join(",");
    let mut variables = vec![("NODE_USE_ENV_PROXY", "1".into()), ("TOLLHOUSE_URL", url.clone())];
    variables.extend(PROXY_VARIABLES.map(|name| (name, url.clone())));
    variables.extend(["NO_PROXY", "no_proxy"].map(|name| (name, direct.clone())));
    variables.extend(CA_VARIABLES.map(|name| (name, format!("{RUNTIME_FOLDER}/{CA_FILE}"))));
    variables
}

pub(super) fn write_files(config: &Settings, folder: &Path) -> io::Result<()> {
    // `tools pin` runs servers before any gateway has made a CA.
    let mut roots = fs::read(config.state.join("ca.pem")).unwrap_or_default();
    // Hosts that are tunnelled show their own certificates.
    if config.egress.has_tunnels() {
        let system = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];
        roots.extend(system.iter().find_map(|file| fs::read(file).ok()).unwrap_or_default());
    }
    fs::write(folder.join(CA_FILE), roots)?;
    fs::write(folder.join(HOSTS_FILE), "127.0.0.1 localhost sandbox\n::1 localhost\n")
}
