//! Programs that ignore the proxy variables, in a network namespace with its own name server.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Child;

use super::inside_of;
use crate::harness::{Gate, Setup, eventually, run, server_pem, tools};
use crate::identity::authority::{tls_url, with_tls};

const BINARY: &str = env!("CARGO_BIN_EXE_tollhouse");
const PERMIT: &str = r#"permit (principal, action, resource is Host)
when { [Host::"site.test", Host::"plain.test", Host::"unknown.test"].contains(resource) };"#;

struct Namespace {
    stand_ins: Child,
    /// Put before a command, these run it there.
    enter: Vec<String>,
}

impl Namespace {
    /// Gives a gateway that will run in it.
    async fn make(setup: Setup, name_server: &str) -> (Self, Setup) {
        let setup = setup
            .on_embedded_store()
            .policy(PERMIT)
            .config("egress.hosts = { 'site.test' = '127.0.0.1:9443', 'plain.test' = '127.0.0.1:9080' }")
            .file("site.pem", server_pem("site.test"))
            .file("resolv.conf", format!("nameserver {name_server}\n"))
            .file("app/file", "");
        let script = "ip link set lo up; mount --bind resolv.conf /etc/resolv.conf; exec /usr/bin/python3 $0 2>/dev/null";
        let mut unshare = tools::clean("unshare");
        unshare
            .args(["-Urnm", "sh", "-ec", script])
            .arg(tools::source("tests/e2e/sandbox/stand_ins.py"));
        unshare.env("PATH", "/usr/bin:/usr/sbin").current_dir(setup.folder());
        let mut stand_ins = unshare.stdout(Stdio::piped()).spawn().unwrap();
        let mut ready = [0; 6];
        stand_ins.stdout.as_mut().unwrap().read_exact(&mut ready).await.unwrap();
        let target = format!("--target={}", stand_ins.id().unwrap());
        // Entering a mount namespace leaves the working folder.
        let enter =
            format!(r#"exec nsenter {target} -U -n -m --preserve-credentials env -C "$PWD" "$@""#);
        let enter = Vec::from(["sh", "-c", &enter, "sh"].map(String::from));
        let launcher = Vec::from_iter(enter.iter().map(String::as_str).chain([BINARY]));
        let setup = setup.launched_by(&launcher);
        (Self { stand_ins, enter }, setup)
    }

    fn command(&self, gate: &Setup, words: &[&str]) -> tokio::process::Command {
        let mut command = tools::clean(&self.enter[0]);
        command.args(&self.enter[1..]).args(words).current_dir(gate.path("app"));
        command
    }

    /// What the stand-ins have seen, up to the line with `last`.
    async fn seen_until(&mut self, last: &str) -> String {
        let mut lines = BufReader::new(self.stand_ins.stdout.as_mut().unwrap()).lines();
        let mut seen = String::new();
        while !seen.contains(last) {
            let line = tokio::time::timeout(crate::harness::PATIENCE, lines.next_line()).await;
            seen += &line.unwrap().unwrap().unwrap();
        }
        seen
    }
}

#[tokio::test]
async fn no_query_leaves_for_a_denied_name() {
    let (mut namespace, setup) = Namespace::make(Gate::new(), "127.0.0.1").await;
    let gate = setup.start().await;
    let script = "getent hosts looked-up.denied.test > /dev/null
        for url in https://a.denied.test http://b.denied.test https://site.test/fetched https://unknown.test; do
            for proxy in '' '*'; do curl -s --noproxy \"$proxy\" -o /dev/null -w '%{http_code} ' $url; done
        done";
    assert_eq!(inside_of(&gate, "app", script).await.ok(), "403 403 403 403 200 200 502 502 ");
    let seen = namespace.seen_until("unknown").await;
    assert!(seen.contains("/fetched") && !seen.contains("denied"), "{seen}");
}

#[tokio::test]
async fn a_captured_request_for_another_host_than_its_tls_names_is_refused() {
    let (mut namespace, setup) = Namespace::make(Gate::new(), "127.0.0.1").await;
    let gate = setup.start().await;
    let script = "get() { curl -s --noproxy '*' -o /dev/null -w '%{http_code} ' \"$@\"; }
        get -H 'Host: plain.test' https://site.test/fronted; get http://plain.test/last";
    assert_eq!(inside_of(&gate, "app", script).await.ok(), "421 200 ");
    assert_eq!(namespace.seen_until("/last").await, "path /last");
}

#[tokio::test]
async fn the_sidecar_captures_for_a_pod() {
    let (mut namespace, setup) = Namespace::make(with_tls(Gate::new()), "127.0.0.53").await;
    let gate = setup.start().await;
    gate.write("app/token", gate.token("coder", "pod-1").await);
    let mut sidecar = namespace.command(&gate, &[BINARY, "sidecar", "--capture", "--token=token"]);
    sidecar.args([
        "--gateway",
        &tls_url(&gate),
        "--gateway-ca=../listener-ca.pem",
        "--write-ca=ca.pem",
    ]);
    let _sidecar = sidecar.stdout(Stdio::null()).spawn().unwrap();
    eventually("the CA", async || gate.path("app/ca.pem").exists().then_some(())).await;

    let urls = [
        "https://denied.test/no",
        "http://denied.test/no",
        "https://site.test/a",
        "http://plain.test/b",
    ];
    let mut curl = namespace
        .command(&gate, &["curl", "-s", "--cacert", "ca.pem", "-w", "%{stderr}%{http_code} "]);
    assert_eq!(run(curl.args(urls)).await.stderr, "403 403 200 200 ");
    let program = r#"class Get { public static void main(String[] a) throws Exception {
        java.net.URI.create("https://site.test/java").toURL().openStream().close(); } }"#;
    gate.write("app/Get.java", program);
    let java = ["/usr/bin/java", "-Djavax.net.ssl.trustStore=truststore.p12", "Get.java"];
    run(&mut namespace.command(&gate, &java)).await.ok();
    assert_eq!(namespace.seen_until("/java").await, "path /apath /bpath /java");
    assert!(gate.records("decision").await.iter().all(|call| call["actor"] == "pod-1"));
}
