//! A real kube-apiserver and etcd on loopback, with agent-sandbox's CRDs and `deploy/sandbox`.
//!
//! No controller or kubelet runs, so tests make the objects that those would.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::{Arc, Weak};

use serde_json::{Deserializer, Value};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::tool;
use crate::harness::{Gate, Ran, client, eventually, run, tools};
use crate::identity::authority::Authority;

const CRDS: &str = "https://github.com/kubernetes-sigs/agent-sandbox/releases/download/v1.0.0/\
                    sandbox-with-extensions.yaml";

pub struct ApiServer {
    pub url: String,
    pub ca: String,
    admin: String,
    processes: Vec<Child>,
    folder: TempDir,
}

impl ApiServer {
    /// It is slow to start, so tests that run at the same time get the same one.
    pub async fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<ApiServer>> = Mutex::const_new(Weak::new());
        let mut running = RUNNING.lock().await;
        if let Some(server) = running.upgrade() {
            return server;
        }
        let server = Arc::new(Self::start().await);
        server.install().await;
        *running = Arc::downgrade(&server);
        server
    }

    /// One of a test's own, with nothing installed.
    pub async fn start() -> Self {
        let (ip, authority) = (Gate::new().agents().ip(), Authority::root());
        let (url, admin) =
            (format!("https://{ip}:6443"), tollhouse::base::random::random_id::<24>());
        let (folder, processes) = (TempDir::new().unwrap(), Vec::new());
        let mut server = Self { url: url.clone(), ca: authority.pem(), admin, processes, folder };
        server.write("ca.pem", &server.ca);
        let audited = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, users: [gateway]}]";
        server.write("audit.yaml", audited);
        server.write("server.pem", &authority.server(&ip.to_string()).both());
        server.write(
            "tokens.csv",
            &format!("{0},admin,1,system:masters\n{0}-2,gateway,2,system:masters\n", server.admin),
        );
        server.write("accounts.key", &run(tools::clean("openssl").arg("genrsa")).await.ok());
        server.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd-data --initial-cluster=default=http://{ip}:2380
                 --listen-client-urls=http://{ip}:2379 --advertise-client-urls=http://{ip}:2379
                 --listen-peer-urls=http://{ip}:2380 --initial-advertise-peer-urls=http://{ip}:2380"
            ),
        );
        server.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://{ip}:2379 --bind-address={ip} --advertise-address={ip}
                 --secure-port=6443 --tls-cert-file=server.pem --tls-private-key-file=server.pem
                 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16
                 --audit-policy-file=audit.yaml --audit-log-path=audit.log
                 --token-auth-file=tokens.csv --authorization-mode=RBAC --profiling=false
                 --service-account-issuer=https://kubernetes.default.svc.cluster.local
                 --service-account-jwks-uri={url}/openid/v1/jwks
                 --service-account-key-file=accounts.key
                 --service-account-signing-key-file=accounts.key"
            ),
        );
        let client = client(&[&server.ca]).build().unwrap();
        eventually("the API server", async || {
            for (process, name) in server.processes.iter_mut().zip(["etcd", "kube-apiserver"]) {
                let log = || std::fs::read_to_string(server.folder.path().join(name)).unwrap();
                assert!(process.try_wait().unwrap().is_none(), "{name} exited: {}", log());
            }
            let ready = client.get(format!("{url}/readyz")).bearer_auth(&server.admin).send().await;
            ready.ok()?.error_for_status().ok()
        })
        .await;
        server
    }

    /// That of the user `gateway`, whose requests alone are in the audit log.
    pub fn gateways_token(&self) -> String {
        format!("{}-2", self.admin)
    }

    /// Each request as the server read it on arrival.
    pub fn audit_log(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(self.folder.path().join("audit.log")).unwrap_or_default();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter(|event| event["stage"] == "RequestReceived").collect()
    }

    fn spawn(&mut self, program: &str, args: &str) {
        let log = File::create(self.folder.path().join(program)).unwrap();
        let mut command = tool(program).into_std();
        command.args(args.split_whitespace()).current_dir(&self.folder);
        self.processes.push(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    async fn install(&self) {
        let crds = match std::env::var_os("TOLLHOUSE_TEST_CRDS") {
            Some(folder) => std::path::absolute(folder).unwrap(),
            None => self.download_crds().await,
        };
        self.apply_file(&crds).await.ok();
        // kubectl fails at once on a definition that has no conditions yet.
        eventually("the definitions", async || {
            let ran =
                self.kubectl("wait --for=condition=Established --timeout=80s crd --all").await;
            (ran.code == Some(0)).then_some(())
        })
        .await;
        self.apply_file(&tools::source("deploy/sandbox/namespace.yaml")).await.ok();
        self.apply_file(&tools::source("deploy/sandbox")).await.ok();
        self.kubectl("create namespace tollhouse").await.ok();
        self.kubectl("label namespace tollhouse pod-security.kubernetes.io/warn=restricted")
            .await
            .ok();
    }

    async fn download_crds(&self) -> PathBuf {
        let file = tools::installed("cluster").join("agent-sandbox.yaml");
        if !file.exists() {
            // With the machine's proxy settings, unlike the commands under test.
            let fetched = run(Command::new("curl").args(["-fsSL", "-m", "60", CRDS])).await;
            assert!(
                fetched.code == Some(0),
                "cannot download {CRDS}: {}Set TOLLHOUSE_TEST_CRDS to a folder with the files in \
                 k8s/crds of kubernetes-sigs/agent-sandbox.",
                fetched.stderr
            );
            std::fs::write(&file, fetched.stdout).unwrap();
        }
        file
    }

    fn command(&self, args: &str) -> Command {
        let mut kubectl = tool("kubectl");
        kubectl.current_dir(&self.folder).env("HOME", self.folder.path());
        kubectl.args(["--server", &self.url, "--token", &self.admin]);
        kubectl.arg("--certificate-authority=ca.pem").args(args.split_whitespace());
        kubectl
    }

    pub async fn kubectl(&self, args: &str) -> Ran {
        run(&mut self.command(args)).await
    }

    async fn apply_file(&self, path: &Path) -> Ran {
        run(self.command("apply --server-side --validate=strict -o json -f").arg(path)).await
    }

    pub async fn try_apply(&self, manifests: &str) -> Ran {
        self.apply_file(&self.write(&tollhouse::base::random::random_id::<12>(), manifests)).await
    }

    /// The objects as stored. They must pass strict validation with no warning.
    pub async fn apply(&self, manifests: &str) -> Vec<Value> {
        let applied = self.try_apply(manifests).await;
        assert_eq!(applied.stderr, "");
        let printed = applied.ok();
        let objects = Deserializer::from_str(&printed).into_iter::<Value>().map(Result::unwrap);
        objects.flat_map(|it| it["items"].as_array().cloned().unwrap_or_else(|| vec![it])).collect()
    }

    pub async fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get -o json {object}")).await.ok()).unwrap()
    }

    /// From the API that the kubelet uses for projected tokens.
    pub async fn token(&self, args: &str) -> String {
        self.kubectl(&format!("create token {args}")).await.ok().trim().to_owned()
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
