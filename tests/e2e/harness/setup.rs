//! A gateway's folder, before it starts.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tempfile::TempDir;
use tokio::process::Command;
use toml::{Table, Value};

use super::{Database, Gate, Ran, Upstream, authority_pem, run, tools};

/// Holds answer at once unless a test sets `approval.wait`. A busy disk is given time.
const DEFAULTS: &str = r#"
approval.wait = "0s"
egress.ca = ["upstreams.pem"]
limits = { commit = "30s", drain = "5s", free_disk = "1 MiB" }
"#;

pub struct Setup {
    folder: Arc<TempDir>,
    /// What `tollhouse run` keeps for a user goes here, and not into the real home.
    user_state: Arc<TempDir>,
    file: PathBuf,
    config: Table,
    env: Vec<(String, String)>,
    launcher: Vec<String>,
    database: Option<Database>,
    /// Each gateway has a loopback address of its own, so its ports survive a restart.
    ip: Ipv4Addr,
    /// How many gateways have started on this store without stopping in good order.
    pub(super) unstopped: Arc<AtomicUsize>,
}

impl Setup {
    pub(super) fn new() -> Self {
        let folder = Arc::new(TempDir::with_prefix("tollhouse-test-").unwrap());
        std::fs::create_dir(folder.path().join("policies")).unwrap();
        let (file, config) = (folder.path().join("tollhouse.toml"), DEFAULTS.parse().unwrap());
        let launcher = vec![env!("CARGO_BIN_EXE_tollhouse").into()];
        let setup = Self {
            folder,
            user_state: Arc::new(TempDir::with_prefix("tollhouse-user-").unwrap()),
            file,
            config,
            env: Vec::new(),
            launcher,
            database: None,
            ip: own_ip(),
            unstopped: Arc::default(),
        };
        setup.listening().file("upstreams.pem", authority_pem())
    }

    /// Another gateway with the same settings, keys, policies and store.
    pub fn replica(&self) -> Self {
        let ip = own_ip();
        let (folder, file) = (self.folder.clone(), self.path(&format!("{ip}.toml")));
        let (config, env, database) =
            (self.config.clone(), self.env.clone(), self.database.clone());
        Self {
            folder,
            user_state: self.user_state.clone(),
            file,
            config,
            env,
            launcher: self.launcher.clone(),
            database,
            ip,
            unstopped: self.unstopped.clone(),
        }
        .listening()
    }

    fn listening(self) -> Self {
        let (agents, console) = (self.agents(), self.console());
        self.config(&format!("listen = {{ agents = '{agents}', console = '{console}' }}"))
    }

    /// Merges TOML into the config. Tables merge, lists grow and other values are replaced.
    pub fn config(mut self, toml: &str) -> Self {
        self.configure(toml);
        self
    }

    /// The same, for the next start or reload.
    pub fn configure(&mut self, toml: &str) {
        merge(&mut self.config, toml.parse().expect(toml));
        std::fs::write(&self.file, self.config.to_string()).unwrap();
    }

    /// Adds rules to `policies/test.cedar`.
    pub fn policy(self, cedar: &str) -> Self {
        let before = std::fs::read_to_string(self.path("policies/test.cedar")).unwrap_or_default();
        self.file("policies/test.cedar", format!("{before}{cedar}\n"))
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.write(path, content);
        self
    }

    /// Writes a file whole or not at all, since a running gateway may be reading it.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let (path, draft) = (self.path(path), self.path("draft"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&draft, content).unwrap();
        std::fs::rename(draft, path).unwrap();
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Starts the binary by this command line, which ends with its path.
    pub fn launched_by(mut self, words: &[&str]) -> Self {
        self.launcher = words.iter().map(ToString::to_string).collect();
        self
    }

    /// Makes the gateway dial this server for its host name.
    pub fn upstream(self, upstream: &Upstream) -> Self {
        self.host(&upstream.host, upstream.address)
    }

    pub fn host(self, name: &str, address: SocketAddr) -> Self {
        self.config(&format!("egress.hosts.'{name}' = '{address}'"))
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn user_state(&self) -> &Path {
        self.user_state.path()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder().join(relative)
    }

    pub fn agents(&self) -> SocketAddr {
        (self.ip, 8700).into()
    }

    pub fn console(&self) -> SocketAddr {
        (self.ip, 8701).into()
    }

    /// Makes the test's database, which `start` otherwise does.
    pub async fn with_database(mut self) -> Self {
        if self.database.is_none() {
            let database = Database::create(&self.path(".tollhouse")).await;
            if database.is_postgres() {
                self.configure(&format!("database = '{}'", database.url));
            }
            self.database = Some(database);
        }
        self
    }

    /// Uses the embedded store, whichever database the suite runs on.
    pub fn on_embedded_store(mut self) -> Self {
        self.database = Some(Database::embedded(&self.path(".tollhouse")));
        self
    }

    /// Uses this PostgreSQL server, whichever database the suite runs on.
    pub fn on_database(mut self, url: &str) -> Self {
        self.database = Some(Database { url: url.into() });
        self.config(&format!("database = '{url}'"))
    }

    pub fn database(&self) -> &Database {
        self.database.as_ref().expect("the gateway has not started")
    }

    /// The real binary, in the gateway's folder and with its config.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tools::clean(&self.launcher[0]);
        command.args(&self.launcher[1..]);
        command.env("XDG_STATE_HOME", self.user_state());
        command.current_dir(self.folder()).envs(self.env.iter().cloned());
        command.arg("--config").arg(&self.file).args(args);
        command
    }

    pub async fn cli(&self, args: &[&str]) -> Ran {
        run(&mut self.command(args)).await
    }

    pub async fn start(self) -> Gate {
        Gate::launch(self.with_database().await).await
    }

    /// What `serve` prints when it refuses to start.
    pub async fn refused(self) -> String {
        self.with_database().await.cli(&["serve"]).await.failed()
    }
}

fn own_ip() -> Ipv4Addr {
    let [a, b, c] = tollhouse::base::random::random();
    Ipv4Addr::new(127, a.clamp(1, 254), b, c)
}

fn merge(into: &mut Table, from: Table) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(into)), Value::Table(from)) => merge(into, from),
            (Some(Value::Array(into)), Value::Array(from)) => into.extend(from),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}
