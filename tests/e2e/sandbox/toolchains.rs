//! Real tools under `run`, with no setting of Tollhouse's: each fetches, and is refused readably.

use std::path::{Path, PathBuf};

use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CONTENT_TYPE;

use super::{inside_of, outside, with_checkout};
use crate::harness::{Gate, Ran, Upstream, run, server_tls, tools};

const PERMIT: &str = r#"permit (principal, action, resource == Host::"packages.test");"#;

struct Sites {
    gate: Gate,
    packages: Upstream,
    denied: Upstream,
}

impl Sites {
    async fn start() -> Self {
        let setup = Gate::new().policy(PERMIT).file("site/index.html", "");
        let site = setup.path("site");
        let serve = move |uri: http::Uri| std::future::ready(file(&site, uri.path()));
        let app = axum::Router::new().fallback(serve);
        let packages =
            Upstream::serve("packages.test", Some(server_tls("packages.test")), app).await;
        let denied = Upstream::tls("denied.test").await;
        let home = std::env::home_dir().unwrap();
        let setup = setup.upstream(&packages).upstream(&denied).env("HOME", home.to_str().unwrap());
        let gate = with_checkout(setup).await;
        let script = tools::source("tests/e2e/sandbox/packages.py");
        outside(&gate, &format!("cd site; /usr/bin/python3 {script:?}")).await;
        Self { gate, packages, denied }
    }

    /// `SITE` in the arguments and files stands for each site's URL in turn.
    async fn check(
        &self,
        program: impl AsRef<Path>,
        arguments: &[&str],
        files: &[(&str, &str)],
        fetched: &str,
    ) {
        let program = program.as_ref();
        let attempt = async |site: &Upstream| {
            let fill = |text: &str| text.replace("SITE", &site.url(""));
            let folder = tempfile::tempdir_in(self.gate.folder()).unwrap();
            for (name, text) in files {
                std::fs::write(folder.path().join(name), fill(text)).unwrap();
            }
            let system = Path::new("/usr/bin");
            let path = std::env::join_paths([program.parent().unwrap(), system]).unwrap();
            let mut command = self.gate.command(&["run", "--agent", "coder", "--"]);
            command.arg(program).args(arguments.iter().map(|it| fill(it)));
            run(command.current_dir(&folder).env("PATH", path)).await
        };
        let ran = attempt(&self.packages).await;
        assert_eq!(ran.code, Some(0), "{ran:?}");
        assert!(self.packages.seen().iter().any(|seen| seen.target.ends_with(fetched)), "{ran:?}");
        self.assert_refused(&attempt(&self.denied).await);
    }

    #[track_caller]
    fn assert_refused(&self, ran: &Ran) {
        let (by_tool, account) = ran.stderr.rsplit_once("tollhouse: ").unwrap();
        let (_, by_tool) = by_tool.split_once('\n').unwrap();
        let said = format!("{}{by_tool}", ran.stdout);
        assert!(said.contains("403") || said.contains("No rule permits"), "{ran:?}");
        assert!(
            account.contains("denied GET denied.test")
                || account.contains("denied HEAD denied.test"),
            "{ran:?}"
        );
        self.denied.assert_untouched();
    }
}

fn file(site: &Path, path: &str) -> axum::response::Response {
    let index = if path.ends_with('/') { "index.html" } else { "" };
    let kind = if index.is_empty() { "text/plain" } else { "text/html" };
    match std::fs::read(site.join(format!(".{path}{index}"))) {
        Ok(bytes) => ([(CONTENT_TYPE, kind)], bytes).into_response(),
        Err(_) => StatusCode::NOT_FOUND.into_response(),
    }
}

fn installed(program: &str) -> PathBuf {
    tools::installed("toolchains").join(program)
}

#[tokio::test]
async fn curl_with_and_without_the_variables() {
    let sites = Sites::start().await;
    sites.check("/usr/bin/curl", &["-sS", "--fail-with-body", "SITE/hello"], &[], "/hello").await;
    sites
        .check("/usr/bin/env", &["-i", "curl", "-sSf", "SITE/hello?bare"], &[], "/hello?bare")
        .await;
}

#[tokio::test]
async fn git_in_a_checkout_a_worktree_and_a_submodule() {
    let sites = Sites::start().await;
    let gate = &sites.gate;
    let script = "cd app; git worktree add -q ../tree; git -c protocol.file.allow=always submodule -q add ../site/source library";
    outside(gate, script).await;
    for folder in ["app", "tree", "app/library"] {
        let script = "git fetch -q https://packages.test/app.git main; git cat-file -e FETCH_HEAD
            echo more >> work; git add work; git commit -qm inside";
        inside_of(gate, folder, script).await.ok();
        assert_eq!(outside(gate, &format!("git -C {folder} log -1 --format=%s")).await, "inside\n");
        sites.assert_refused(
            &inside_of(gate, folder, "git fetch https://denied.test/app.git").await,
        );
    }
    let script =
        "git submodule -q add https://packages.test/app.git added; git worktree add -q inner";
    inside_of(gate, "app", script).await.ok();
    outside(gate, "cd app; git -C added status; git -C inner status; git submodule status").await;
}

#[tokio::test]
async fn pip_and_uv() {
    let sites = Sites::start().await;
    // Below this level, pip says only that it found no version.
    let pip = ["install", "-vv", "--target=out", "--index-url=SITE/simple", "sample"];
    sites.check(installed("venv/bin/pip"), &pip, &[], ".whl").await;
    let sites = Sites::start().await;
    let uv = ["pip", "install", "--target=out", "--index-url=SITE/simple", "sample"];
    sites.check(installed("conda/bin/uv"), &uv, &[], ".whl").await;
}

#[tokio::test]
async fn python_libraries() {
    let sites = Sites::start().await;
    let aiohttp = "import aiohttp, asyncio\nasync def get():\n  async with aiohttp.ClientSession() as session:\n    \
        print(await (await session.get('SITE/hello?aiohttp')).text())\nasyncio.run(get())";
    for (script, fetched) in [
        ("import requests; requests.get('SITE/hello?requests').raise_for_status()", "?requests"),
        ("import urllib3; print(urllib3.request('GET', 'SITE/hello?urllib3').data)", "?urllib3"),
        (aiohttp, "?aiohttp"),
        (
            "import stripe; stripe.api_base = 'SITE'; stripe.Balance.retrieve(api_key='none')",
            "/balance",
        ),
    ] {
        sites.check(installed("venv/bin/python"), &["-c", script], &[], fetched).await;
    }
}

#[tokio::test]
async fn npm_and_the_fetch_of_node_20() {
    let sites = Sites::start().await;
    let npm = ["install", "--no-audit", "--registry=SITE/npm/", "sample"];
    sites.check(installed("conda/bin/npm"), &npm, &[("package.json", "{}")], ".tgz").await;
    let script = "require('assert').match(process.version, /^v20/); fetch('SITE/hello').then(r => r.text()).then(console.log)";
    sites.check(installed("conda/bin/node"), &["-e", script], &[], "/hello").await;
}

#[tokio::test]
async fn cargo() {
    let manifest = "[package]\nname = 'app'\nedition = '2021'\n[lib]\npath = 'lib.rs'\n\
        [dependencies]\nsample = { version = '1', registry = 'own' }";
    let arguments = ["fetch", "--config", "registries.own.index='sparse+SITE/cargo/'"];
    let files = [("Cargo.toml", manifest), ("lib.rs", "")];
    Sites::start().await.check(env!("CARGO"), &arguments, &files, "/download").await;
}

#[tokio::test]
async fn go() {
    let script = "package main\nimport (\"os\"; \"os/exec\")\nfunc main() {\n\
        get := exec.Command(\"go\", \"mod\", \"download\", \"example.test/sample@v1.0.0\")\n\
        get.Env = append(os.Environ(), \"GOPROXY=SITE/go\", \"GOSUMDB=off\")\nget.Stderr = os.Stderr\n\
        if get.Run() != nil { os.Exit(1) }\n}";
    let files = [("main.go", script)];
    Sites::start()
        .await
        .check(installed("conda/bin/go"), &["run", "main.go"], &files, ".zip")
        .await;
}

#[tokio::test]
async fn java_and_maven() {
    let sites = Sites::start().await;
    let program = r#"class Get { public static void main(String[] a) throws Exception {
        System.out.write(java.net.URI.create("SITE/hello").toURL().openStream().readAllBytes()); } }"#;
    sites.check("/usr/bin/java", &["Get.java"], &[("Get.java", program)], "/hello").await;
    let project = "<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId>\
        <parent><groupId>test</groupId><artifactId>sample</artifactId><version>1</version></parent>\
        <repositories><repository><id>central</id><url>SITE/maven</url></repository></repositories></project>";
    sites.check("/usr/bin/mvn", &["-B", "validate"], &[("pom.xml", project)], ".pom").await;
}

#[tokio::test]
async fn apt_with_a_flat_repository() {
    let script =
        "mkdir -p lists/partial; own=\"-o Dir::State=$PWD -o Dir::Cache=$PWD -o Dir::Etc=$PWD\"
        apt-get $own -o APT::Sandbox::User=root update; apt-cache $own show sample";
    let files = [("sources.list", "deb [trusted=yes] SITE/apt ./\n")];
    Sites::start().await.check("/bin/sh", &["-ec", script], &files, "/apt/Packages").await;
}

#[tokio::test]
async fn headless_chromium() {
    let arguments = ["--headless", "--no-sandbox", "--dump-dom", "SITE/hello"];
    Sites::start().await.check("/usr/bin/chromium", &arguments, &[], "/hello").await;
}
