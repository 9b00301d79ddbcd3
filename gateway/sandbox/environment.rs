//! The variables and small files that send a sandbox's tools to the gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::{IpAddr, SocketAddr};

use super::handover::MAX_SOCKETS;
use super::{RUNTIME_FOLDER, Settings, kubeconfig};
use crate::net::address::Pattern;
use crate::net::tcp::TcpPort;
use crate::net::{capture, trust_stores};
use crate::workspace::git;

pub type Variables = BTreeMap<OsString, OsString>;

/// For every MCP server. Python orders a set anew at each start, and
/// a tool's description that is made from one would drift.
pub fn steady_variables() -> Variables {
    [("PYTHONHASHSEED".into(), "0".into())].into()
}

const CA_FILE: &str = "ca.pem";
const KUBECONFIG: &str = "kubeconfig";

/// Where systems keep their roots.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
const JAVA_STORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
const BROWSER_POLICIES: [&str; 4] = [
    "/etc/chromium/policies/managed/tollhouse.json",
    "/etc/opt/chrome/policies/managed/tollhouse.json",
    "/etc/opt/chrome_for_testing/policies/managed/tollhouse.json",
    "/etc/opt/edge/policies/managed/tollhouse.json",
];

/// A file that the sandbox has in [`RUNTIME_FOLDER`], and in place of these of the host's.
pub(super) struct OwnFile {
    pub name: &'static str,
    pub bytes: Vec<u8>,
    pub places: &'static [&'static str],
}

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
pub fn git_identity(settings: &git::Settings) -> Variables {
    let mut variables = Variables::new();
    for (key, part) in [("user.name", "NAME"), ("user.email", "EMAIL")] {
        for role in ["AUTHOR", "COMMITTER"] {
            let name = format!("GIT_{role}_{part}");
            variables.extend(git::last(settings, key).map(|value| (name.into(), value.into())));
        }
    }
    variables
}

/// The web's ports, those that the config names for some host, and each in `egress.tcp`.
pub(super) fn captured(config: &Settings) -> miette::Result<BTreeSet<SocketAddr>> {
    const MOST: usize = MAX_SOCKETS - 2;
    let egress = &config.egress;
    let mut all = BTreeSet::from_iter(egress.tcp.iter().filter_map(TcpPort::in_sandbox));
    // A name that has an address of its own may be a web server's too.
    let own = named_addresses(config)
        .map(|(address, _)| address)
        .chain([capture::SANDBOX_ADDRESS.into()]);
    all.extend(
        own.flat_map(|address| capture::WEB_PORTS.map(|port| SocketAddr::new(address, port))),
    );
    miette::ensure!(
        all.len() <= MOST,
        "a sandbox has room for about {} entries of egress.tcp",
        MOST / 3
    );
    let named = egress.reach.iter().chain(&egress.tunnel).filter_map(Pattern::named_port);
    let named = BTreeSet::from_iter(named.filter(|it| *it != port(config)));
    let room = MOST - all.len();
    all.extend(
        named.into_iter().take(room).map(|port| SocketAddr::from((capture::SANDBOX_ADDRESS, port))),
    );
    Ok(all)
}

fn named_addresses(config: &Settings) -> impl Iterator<Item = (IpAddr, &str)> {
    let named = config.egress.tcp.iter().filter(|it| it.host.ip().is_none());
    let named = named.filter_map(|it| Some((it.in_sandbox()?.ip(), it.host.as_str())));
    named.filter(|(address, _)| !address.is_loopback())
}

/// A grant's own variables win.
pub(super) fn add_placeholders(variables: &mut Variables, config: &Settings) {
    let has_clusters = !config.egress.kubernetes.is_empty();
    let kubeconfig = has_clusters.then(|| ("KUBECONFIG", format!("{RUNTIME_FOLDER}/{KUBECONFIG}")));
    let address = gateway_url(config).replace("http://", "");
    for (name, value) in config.placeholders.iter().cloned().chain(kubeconfig) {
        variables.entry(name.into()).or_insert(value.replace("{gateway}", &address).into());
    }
}

/// Adds to the lists among `variables`, where a grant's own entries stay.
pub(super) fn add_trust(variables: &mut Variables) {
    let java = format!("-Djavax.net.ssl.trustStore={RUNTIME_FOLDER}/{}", trust_stores::JAVA_FILE);
    let python = format!("{RUNTIME_FOLDER}/python");
    for (name, first, separator) in [("JAVA_TOOL_OPTIONS", java, " "), ("PYTHONPATH", python, ":")]
    {
        let list = [OsString::from(first)].into_iter().chain(variables.remove(OsStr::new(name)));
        variables.insert(name.into(), Vec::from_iter(list).join(separator.as_ref()));
    }
}

/// The gateway's port inside is the one outside, so that a client's settings serve in both.
pub(super) fn port(config: &Settings) -> u16 {
    Some(config.gateway.port()).filter(|port| *port >= 1024).unwrap_or(8700)
}

/// As a sandbox reaches it.
pub fn gateway_url(config: &Settings) -> String {
    let address =
        if config.egress.reaches_host("127.0.0.1") { SPARE_LOOPBACK } else { "127.0.0.1" };
    format!("http://{address}:{}", port(config))
}

pub(super) fn routing(config: &Settings) -> Vec<(&'static str, String)> {
    // Loopback names mean the sandbox's own servers, unless the operator has let them out.
    let mut local = vec!["localhost", "127.0.0.1", "::1"];
    local.retain(|name| !config.egress.reaches_host(name));
    let url = gateway_url(config);
    let direct = [local, vec![SPARE_LOOPBACK]].concat().join(",");
    let mut variables = vec![("NODE_USE_ENV_PROXY", "1".into()), ("TOLLHOUSE_URL", url.clone())];
    variables.extend(PROXY_VARIABLES.map(|name| (name, url.clone())));
    variables.extend(["NO_PROXY", "no_proxy"].map(|name| (name, direct.clone())));
    variables.extend(CA_VARIABLES.map(|name| (name, format!("{RUNTIME_FOLDER}/{CA_FILE}"))));
    variables
}

pub(super) fn files(config: &Settings) -> [OwnFile; 8] {
    // `tools pin` runs servers before any gateway has made a CA.
    let own = fs::read(config.state.join("ca.pem")).unwrap_or_default();
    let mut roots = own.clone();
    // Hosts that are tunnelled show their own certificates. And Python refuses an empty list.
    if config.egress.has_tunnels() || own.is_empty() {
        roots
            .extend(SYSTEM_BUNDLES.iter().find_map(|file| fs::read(file).ok()).unwrap_or_default());
    }
    let file = |name, bytes, places| OwnFile { name, bytes, places };
    let listed: String =
        named_addresses(config).map(|(address, name)| format!("{address} {name}\n")).collect();
    let clusters = kubeconfig::text(
        &config.egress,
        &gateway_url(config),
        &format!("{RUNTIME_FOLDER}/{CA_FILE}"),
    );
    let lookups =
        "passwd: files\ngroup: files\nhosts: files dns\nprotocols: files\nservices: files\n";
    [
        file(trust_stores::JAVA_FILE, trust_stores::for_java(&roots), &JAVA_STORES),
        file(trust_stores::CHROMIUM_FILE, trust_stores::for_chromium(&own), &BROWSER_POLICIES),
        file(CA_FILE, roots, &SYSTEM_BUNDLES),
        file("python/sitecustomize.py", include_bytes!("sitecustomize.py").into(), &[]),
        file(
            "hosts",
            format!("127.0.0.1 localhost sandbox\n::1 localhost\n{listed}").into(),
            &["/etc/hosts"],
        ),
        file(KUBECONFIG, clusters.into(), &[]),
        file(
            "resolv.conf",
            format!("nameserver {}\n", capture::RESOLVER).into(),
            &["/etc/resolv.conf"],
        ),
        file("nsswitch.conf", lookups.into(), &["/etc/nsswitch.conf"]),
    ]
}
