//! A running gateway. When its test ends, its log must verify and replay, and must hold one
//! outcome for each forwarded call.

use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::process::Child;
use std::sync::atomic::Ordering;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::process::Command;

use super::outcomes::assert_one_outcome_each;
use super::{Ran, Setup, client, eventually, tools};

pub struct Gate {
    setup: Setup,
    process: Option<Child>,
    sound: bool,
}

impl Gate {
    #[expect(clippy::new_ret_no_self, reason = "a gateway is set up before it runs")]
    pub fn new() -> Setup {
        Setup::new()
    }

    pub(super) async fn launch(setup: Setup) -> Self {
        let mut gate = Self { setup, process: None, sound: true };
        gate.start_again().await;
        gate
    }

    /// Starts a stopped or killed gateway on the same addresses.
    pub async fn start_again(&mut self) {
        assert!(self.try_to_start().await, "the gateway exited");
    }

    /// Says whether it became ready.
    pub async fn try_to_start(&mut self) -> bool {
        assert!(self.process.is_none(), "it is running");
        let stderr = File::options().create(true).append(true).open(self.output("stderr")).unwrap();
        let mut serve = self.command(&["serve"]).into_std();
        serve.stdout(File::create(self.output("stdout")).unwrap()).stderr(stderr);
        self.process = Some(serve.stdin(std::process::Stdio::null()).spawn().unwrap());
        self.unstopped.fetch_add(1, Ordering::SeqCst);
        eventually("the gateway to start", async || {
            let exited = self.process.take_if(|process| process.try_wait().unwrap().is_some());
            let is_ready = self.stdout().contains("Tollhouse is ready.");
            exited.map(|_| false).or(is_ready.then_some(true))
        })
        .await
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().expect("it is not running"))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.process.take().unwrap().wait().unwrap();
    }

    /// SIGTERM, after which it must exit cleanly.
    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        let process = self.process.as_mut().unwrap();
        let status = eventually("the gateway to stop", async || process.try_wait().unwrap()).await;
        self.process = None;
        self.unstopped.fetch_sub(1, Ordering::SeqCst);
        assert!(status.success(), "{status}");
    }

    /// For a test that damages the log or the state on purpose.
    pub fn expect_damage(&mut self) {
        self.sound = false;
    }

    fn output(&self, stream: &str) -> std::path::PathBuf {
        self.path(&format!("{}.{stream}", self.agents().ip()))
    }

    pub fn stdout(&self) -> String {
        std::fs::read_to_string(self.output("stdout")).unwrap()
    }

    pub fn stderr(&self) -> String {
        std::fs::read_to_string(self.output("stderr")).unwrap()
    }

    pub fn ca_file(&self) -> std::path::PathBuf {
        self.path(".tollhouse/ca.pem")
    }

    pub fn ca(&self) -> String {
        std::fs::read_to_string(self.ca_file()).unwrap()
    }

    /// A URL on the agents' listener, such as `/route/billing/x`.
    pub fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.agents())
    }

    pub fn proxy_url(&self, token: &str) -> String {
        format!("http://agent:{token}@{}", self.agents())
    }

    pub async fn token(&self, agent: &str, actor: &str) -> String {
        self.token_with(&["--agent", agent, "--actor", actor]).await
    }

    pub async fn token_with(&self, args: &[&str]) -> String {
        self.cli(&[&["token"], args].concat()).await.ok().trim().to_owned()
    }

    /// A client of the forward proxy, as the actor `<agent>-1`.
    pub async fn agent(&self, agent: &str) -> reqwest::Client {
        self.proxied(&self.token(agent, &format!("{agent}-1")).await).build().unwrap()
    }

    pub fn proxied(&self, token: &str) -> reqwest::ClientBuilder {
        client(&[&self.ca()]).proxy(reqwest::Proxy::all(self.proxy_url(token)).unwrap())
    }

    /// A client of routes and MCP endpoints.
    pub fn direct(&self, token: &str) -> reqwest::Client {
        let bearer = (http::header::AUTHORIZATION, format!("Bearer {token}").parse().unwrap());
        client(&[&self.ca()]).default_headers([bearer].into_iter().collect()).build().unwrap()
    }

    /// A real program, with nothing set but the proxy and the CA.
    pub fn sandboxed(&self, program: impl AsRef<std::ffi::OsStr>, token: &str) -> Command {
        let mut command = tools::clean(program);
        for name in ["HTTPS_PROXY", "https_proxy", "http_proxy"] {
            command.env(name, self.proxy_url(token));
        }
        let trust =
            ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"];
        command.envs(trust.map(|name| (name, self.ca_file())));
        command
    }

    /// Writes a file of rules, and waits until they are in force.
    pub async fn reload(&self, path: &str, content: &str) {
        let reloads = || self.stderr().matches("rules reloaded").count();
        let before = reloads();
        self.write(path, content);
        eventually("the reload", async || (reloads() > before).then_some(())).await;
    }

    pub async fn pending(&self) -> Vec<Value> {
        self.cli(&["approvals", "list", "--json"]).await.json()
    }

    pub async fn approve(&self, hold: &str) {
        self.cli(&["approvals", "approve", hold]).await.ok();
    }

    /// The log's records of one kind, such as `decision`, `refused` or `outcome`, oldest first.
    pub async fn records(&self, kind: &str) -> Vec<Value> {
        let mut records = self.cli(&["audit", "show", "--json"]).await.json();
        records.retain(|record| record["kind"] == kind);
        records
    }

    /// Outcomes are committed after the reply, so they have to be waited for.
    pub async fn outcomes(&self, count: usize) -> Vec<Value> {
        let outcomes = eventually("outcome records", async || {
            Some(self.records("outcome").await).filter(|outcomes| outcomes.len() >= count)
        })
        .await;
        assert_eq!(outcomes.len(), count, "{outcomes:?}");
        outcomes
    }
}

impl Deref for Gate {
    type Target = Setup;

    fn deref(&self) -> &Setup {
        &self.setup
    }
}

impl DerefMut for Gate {
    fn deref_mut(&mut self) -> &mut Setup {
        &mut self.setup
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = kill_process(Pid::from_child(&process), Signal::TERM);
            let deadline = std::time::Instant::now() + super::PATIENCE;
            while process.try_wait().unwrap().is_none() && std::time::Instant::now() < deadline {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let _ = process.kill();
            let status = process.wait().unwrap();
            self.unstopped.fetch_sub(1, Ordering::SeqCst);
            assert!(status.success() || std::thread::panicking(), "{status}\n{}", self.stderr());
        }
        if std::thread::panicking() {
            return eprintln!("The gateway said:\n{}", self.stderr());
        }
        assert!(!self.stderr().contains("panicked at"), "{}", self.stderr());
        if self.sound {
            let cli = |args: &[&str]| Ran::from(self.command(args).into_std().output().unwrap());
            cli(&["audit", "verify"]).ok();
            cli(&["replay", "--all"]).ok();
            let records = cli(&["audit", "show", "--json", "--no-content"]).json();
            assert_one_outcome_each(&records, self.unstopped.load(Ordering::SeqCst));
        }
    }
}
