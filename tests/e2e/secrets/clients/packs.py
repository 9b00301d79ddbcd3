"""Runs one pack's real client through a gateway, against a stand-in on loopback.

Arguments: the gateway's binary, the folder of installed tools, and a case. It works in the current
folder. Every host that a pack names is mapped to the stand-in, so no real service is reached.
"""

import base64
import hashlib
import http.server
import io
import json
import os
import random
import re
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

BINARY, TOOLS, CASE = sys.argv[1:]
HERE = Path.cwd()
PACKS = Path(__file__).parents[4] / "policies/packs"
PLAIN = ["deb.debian.org", "archive.ubuntu.com"]
OTHERS = ["us-west1-docker.pkg.dev", "stranger.test"]
FOLDERS = ["packs/conda/bin", "packs/node_modules/.bin", "gh/conda/bin", "base/conda/bin"]
FOLDERS += ["toolchains/conda/bin"]
env = {
    "PATH": ":".join([*(f"{TOOLS}/{it}" for it in FOLDERS), os.environ["PATH"]]),
    "HOME": str(HERE),
}
# By host and path: bytes, JSON, a (status, headers, body), or a function that gives one of those.
site = {}
seen = []


class StandIn(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        while self.headers.get("transfer-encoding") and (size := int(self.rfile.readline(), 16)):
            self.body += self.rfile.read(size + 2)[:-2]
        place = self.headers["host"] + unquote(urlsplit(self.path).path)
        seen.append((self.command, place, self.body))
        reply = site.get(place, (404, {}, {}))
        reply = reply(self) if callable(reply) else reply
        status, headers, body = reply if isinstance(reply, tuple) else (200, {}, reply)
        if not isinstance(body, bytes):
            headers, body = {"content-type": "application/json", **headers}, encoded(body)
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body), "connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


def encoded(value):
    return json.dumps(value).encode()


def sha256(data):
    return hashlib.sha256(data).digest()


def b64(data):
    return base64.b64encode(data).decode()


def moved(url):
    return 307, {"location": url}, b""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(name, content):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def sh(script, fails=False):
    """What it prints, and if it is meant to fail, its errors too."""
    ran = subprocess.run(
        ["sh", "-ec", script], env=env, capture_output=True, text=True, timeout=50, check=False
    )
    assert bool(ran.returncode) == fails, f"{script}\n{ran.stdout}{ran.stderr}{seen}"
    return ran.stdout + ran.stderr * fails


def tollhouse(arguments):
    return sh(f"'{BINARY}' {arguments}")


def count(mark):
    return sum(mark in f"{method} {place} {body}" for method, place, body in seen)


def pending():
    return [json.loads(line) for line in tollhouse("approvals list --json").splitlines()]


def denied(script, mark):
    """The gateway refuses it, and no request with this mark in it arrives."""
    before = count(mark)
    said = sh(script, fails=True)
    assert re.search("403|No rule permits", said), said
    assert count(mark) == before and not pending(), seen


def held(script, mark, summary):
    """The request with this mark in it arrives only after its approval, and once."""
    before = count(mark)
    said = sh(script, fails=True)
    holds = pending()
    assert [hold["summary"] for hold in holds] == [summary], (holds, said)
    assert count(mark) == before, seen
    tollhouse(f"approvals approve {holds[0]['id']}")
    sh(script)
    assert count(mark) == before + 1, seen


def npm():
    manifest = {"name": "@acme/tiny", "version": "1.0.0"}
    tarball = "registry.yarnpkg.com/@acme/tiny/-/tiny-1.0.0.tgz"
    site[tarball] = tarred("package/package.json", encoded(manifest))
    dist = {"tarball": f"https://{tarball}", "shasum": hashlib.sha1(site[tarball]).hexdigest()}
    versions = {"1.0.0": {**manifest, "dist": dist}}
    listing = {**manifest, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    site["registry.yarnpkg.com/@acme/tiny"] = listing
    site["registry.npmjs.org/@acme/app"] = lambda it: {} if it.body else (404, {}, {})
    site["registry.npmjs.org/-/whoami"] = {"username": "acme"}
    write(".npmrc", "//registry.npmjs.org/:_authToken=placeholder\nupdate-notifier=false")
    write("app/package.json", '{"name": "@acme/app", "version": "1.0.0"}')
    assert sh("npm whoami") == "acme\n"
    held("cd app; npm publish", "PUT ", "Publish or change @acme/app on npm")
    denied("npm token list", "tokens")
    sh("cd app; yarn --non-interactive add @acme/tiny")
    assert json.loads(Path("app/node_modules/@acme/tiny/package.json").read_text()) == manifest


def github():
    def graphql(request):
        asked = json.loads(request.body)
        if "nodes(ids" in asked["query"]:
            node = {"__typename": "Label", "repository": {"nameWithOwner": "acme/app"}}
            return {"data": {"nodes": [node for _ in asked["variables"]["ids"]]}}
        answers = {
            "createPullRequest": {"createPullRequest": {"pullRequest": {"id": "PR_1", "url": "1"}}},
            "updatePullRequest": {},
            "pullRequests": {"repository": {"pullRequests": {"nodes": []}}},
            "labels(": {"repository": {"labels": {"nodes": [{"id": "L_1", "name": "bug"}]}}},
            "release(": {"repository": {"release": None}},
            "": {"repository": {"id": "R_1", "name": "app", "owner": {"login": "acme"}}},
        }
        return {"data": next(it for word, it in answers.items() if word in asked["query"])}

    api = "api.github.com/repos/acme/app"
    log = "productionresultssa7.blob.core.windows.net/actions-results/1/job-logs.txt"
    logs = "results-receiver.actions.githubusercontent.com/rest/runs/1/logs"
    assets = "uploads.github.com/repos/acme/app/releases/7/assets"
    site["api.github.com/graphql"] = graphql
    site[f"{api}/actions/jobs/1/logs"], site[log] = moved(f"https://{log}"), b"one job"
    site[f"{api}/actions/runs/1/logs"], site[logs] = moved(f"https://{logs}"), b"all jobs"
    site[f"{api}/releases/tags/v1"] = {"id": 7, "upload_url": f"https://{assets}{{?name,label}}"}
    site[assets] = {}
    env.update(GH_TOKEN="placeholder", GH_REPO="acme/app")
    env.update(GH_NO_UPDATE_NOTIFIER="1", GH_TELEMETRY="0")
    sh("gh pr create --head fix --base main --title Fix --body Details --label bug")
    assert count("createPullRequest") == count("updatePullRequest") == 1, seen
    assert sh("gh api repos/acme/app/actions/jobs/1/logs") == "one job"
    assert sh("gh api repos/acme/app/actions/runs/1/logs") == "all jobs"
    Path("app.zip").write_bytes(zipped({"app": "built"}))
    held("gh release upload v1 app.zip", assets, "Add app.zip to release 7 of acme/app")
    assert (assets, Path("app.zip").read_bytes()) in [it[1:] for it in seen]


def go():
    def digest(name):
        return "h1:" + b64(sha256(f"{sha256(text.encode()).hex()}  {name}\n".encode()))

    module, database = "github.com/acme/tiny", "sum.golang.org"
    text, inside = f"module {module}\n", f"{module}@v1.0.0/go.mod"
    version = f"proxy.golang.org/{module}/@v/v1.0.0"
    stored = "storage.googleapis.com/proxy-golang-org-prod/tiny.zip"
    site[f"{version}.info"], site[f"{version}.mod"] = {"Version": "v1.0.0"}, text.encode()
    site[f"{version}.zip"], site[stored] = moved(f"https://{stored}"), zipped({inside: text})

    # A checksum database of one record, signed with a key of its own.
    record = f"{module} v1.0.0 {digest(inside)}\n{module} v1.0.0/go.mod {digest('go.mod')}\n"
    leaf = sha256(b"\0" + record.encode())
    tree = f"go.sum database tree\n1\n{b64(leaf)}\n"
    write("tree", tree)
    sh("""openssl genpkey -algorithm ed25519 -out sum.key
        openssl pkey -in sum.key -pubout -outform der -out sum.pub
        openssl pkeyutl -sign -rawin -inkey sum.key -in tree -out tree.sig""")
    key = b"\1" + Path("sum.pub").read_bytes()[-32:]
    key_id = sha256(f"{database}\n".encode() + key)[:4]
    signature = f"\N{EM DASH} {database} {b64(key_id + Path('tree.sig').read_bytes())}\n"
    site[f"{database}/lookup/{module}@v1.0.0"] = f"0\n{record}\n{tree}\n{signature}".encode()
    site[f"{database}/tile/8/0/000.p/1"] = leaf

    env.update(GOSUMDB=f"{database}+{key_id.hex()}+{b64(key)}", GOFLAGS="-modcacherw")
    sh(f"go telemetry off; go mod download {module}@v1.0.0")
    assert Path("go/pkg/mod", inside).read_text() == text and count("/tile/"), seen
    denied("go mod download stranger.test/text@v1.0.0", "stranger")


def maven():
    def parent(name):
        return f"<groupId>test</groupId><artifactId>{name}</artifactId><version>1</version>"

    def project(inside):
        return f"<project><modelVersion>4.0.0</modelVersion>{inside}</project>"

    def validate(name, repository=None):
        other = f"<repository><id>central</id><url>https://{repository}</url></repository>"
        more = f"<repositories>{other}</repositories>" if repository else ""
        inside = f"<parent>{parent(name)}</parent><artifactId>app</artifactId>{more}"
        write("pom.xml", project(inside))
        return f"mvn -B -s settings.xml -Dmaven.repo.local='{HERE}/fetched' validate"

    plugin = "plugins-artifacts.gradle.org/test/plugin/1/825e/plugin-1.pom"
    site["plugins.gradle.org/m2/test/plugin/1/plugin-1.pom"] = moved(f"https://{plugin}")
    proxy = urlsplit(env["https_proxy"])
    write(
        "settings.xml",
        f"<settings><proxies><proxy><protocol>https</protocol><host>{proxy.hostname}</host>"
        f"<port>{proxy.port}</port><username>agent</username><password>{proxy.password}</password>"
        "</proxy></proxies></settings>",
    )
    sh('keytool -importcert -noprompt -file "$SSL_CERT_FILE" -keystore trust -storepass public')
    env["MAVEN_OPTS"] = "-Djavax.net.ssl.trustStore=trust -Djavax.net.ssl.trustStorePassword=public"
    for name, place, repository in [
        ("tiny", "repo.maven.apache.org/maven2/test/tiny/1/tiny-1.pom", None),
        ("plugin", plugin, "plugins.gradle.org/m2"),
    ]:
        site[place] = project(f"{parent(name)}<packaging>pom</packaging>").encode()
        sh(validate(name, repository))
        assert Path(f"fetched/test/{name}/1/{name}-1.pom").read_bytes() == site[place]
    denied(validate("other", "stranger.test/maven2"), "stranger")


def debian():
    write("apt.conf", f'Dir::State "{HERE}"; Dir::Cache "{HERE}"; Dir::Etc "{HERE}/apt";')
    env["APT_CONFIG"] = str(HERE / "apt.conf")
    apt = "mkdir -p lists/partial; apt-get -o APT::Sandbox::User=root"
    apt += ' -o Acquire::https::CaInfo="$SSL_CERT_FILE"'
    for name, archive in [
        ("one", "http://deb.debian.org/debian"),
        ("two", "https://security.debian.org/debian-security"),
        ("three", "http://archive.ubuntu.com/ubuntu"),
    ]:
        root, content = archive.split("//")[1], name.encode()
        file = f"{name}_1+b1_all.deb"
        site[f"{root}/pool/main/{file}"] = content
        site[f"{root}/dists/stable/main/binary-all/Packages"] = (
            f"Package: {name}\nVersion: 1+b1\nArchitecture: all\nFilename: pool/main/{file}\n"
            f"Size: {len(content)}\nSHA256: {sha256(content).hex()}\n"
        ).encode()
        write("apt/sources.list", f"deb [trusted=yes arch=all] {archive} stable main\n")
        sh(f"{apt} update; {apt} download {name}")
        assert Path(file).read_bytes() == content
    write("apt/sources.list", "deb http://deb.debian.org/stranger stable main\n")
    denied(f"{apt} update", "stranger")


def containers():
    def described(kind, blob):
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "size": len(blob), "digest": f"sha256:{sha256(blob).hex()}"}

    layer, config = tarred("hello", b"hello"), encoded({"rootfs": {"type": "layers"}})
    kind = "application/vnd.oci.image.manifest.v1+json"
    manifest = {"schemaVersion": 2, "mediaType": kind}
    manifest["config"] = described("config.v1+json", config)
    manifest["layers"] = [described("layer.v1.tar+gzip", layer)]
    token = ".".join(b64(encoded({it: "a" * 31})).rstrip("=") for it in ["alg", "sub", "sig"])
    for registry, realm, store in [
        ("index.docker.io", "auth.docker.io/token", "production.cloudfront.docker.com/registry-v2"),
        ("ghcr.io", "ghcr.io/token", "pkg-containers.githubusercontent.com/ghcr1/blobs"),
        ("quay.io", "quay.io/v2/auth", "cdn01.quay.io/quayio-production-s3/sha256"),
        ("registry.k8s.io", None, "cdn.registry.k8s.io/containers/images"),
    ]:
        image = f"{registry}/v2/acme/app"
        challenge = {"www-authenticate": f'Bearer realm="https://{realm}",service="{registry}"'}
        site[f"{registry}/v2/"] = (401, challenge, {}) if realm else {}
        site[f"{image}/manifests/1"] = 200, {"content-type": kind}, manifest
        if realm:
            site[realm] = {"token": token}
        else:
            regional = "us-west1-docker.pkg.dev/v2/k8s-artifacts-prod/images/acme/app/manifests/1"
            site[regional] = site[f"{image}/manifests/1"]
            site[f"{image}/manifests/1"] = moved(f"https://{regional}")
        for blob in [layer, config]:
            digest = f"sha256:{sha256(blob).hex()}"
            site[f"{image}/blobs/{digest}"] = moved(f"https://{store}/{digest}")
            site[f"{store}/{digest}"] = blob
        sh(f"crane pull --format oci {registry}/acme/app:1 {registry}")
        assert Path(registry, "blobs/sha256", sha256(layer).hex()).read_bytes() == layer
        denied(f"crane push {registry} {registry}/acme/app:2", "/uploads")
    assert {method for method, _, _ in seen} <= {"GET", "HEAD"}, seen


def gitlab():
    def backend(request):
        url = urlsplit(request.path)
        cgi = {"GIT_PROJECT_ROOT": "served", "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "coder"}
        cgi.update(env, REQUEST_METHOD=request.command, PATH_INFO=url.path, QUERY_STRING=url.query)
        cgi.update(CONTENT_TYPE=request.headers.get("content-type", ""))
        output = subprocess.check_output(["git", "http-backend"], input=request.body, env=cgi)
        head, body = output.split(b"\r\n\r\n", 1)
        return 200, dict(line.split(": ") for line in head.decode().splitlines()), body

    write(".gitconfig", "[user]\nname = coder\nemail = coder@agents.test")
    for owner in ["acme", "namesake"]:
        sh(f"""git init -q --bare -b main served/{owner}/app.git; cd served/{owner}/app.git
            git config receive.advertisePushOptions true
            git update-ref refs/heads/main $(git commit-tree -m first $(git mktree </dev/null))""")
        for end in ["info/refs", "git-upload-pack", "git-receive-pack"]:
            site[f"gitlab.com/{owner}/app.git/{end}"] = backend
    sh("git clone https://gitlab.com/acme/app.git; git -C app commit --allow-empty -m second")
    push, mark, ours = "git -C app push", "/git-receive-pack", "acme/app on GitLab"
    sh(f"{push} origin HEAD:fix")
    assert sh("git -C served/acme/app.git log --format=%s fix") == "second\nfirst\n"
    theirs = "https://gitlab.com/namesake/app.git"
    held(f"{push} {theirs} HEAD:fix", mark, "Push refs/heads/fix to namesake/app on GitLab")
    held(f"{push} origin main", mark, f"Push refs/heads/main to {ours}")
    held(f"{push} origin :fix", mark, f"Delete refs/heads/fix in {ours}")
    option = "merge_request.auto_merge"
    held(f"{push} -o {option} origin HEAD:b", mark, f"Push refs/heads/b to {ours}, with {option}")

    api = "gitlab.com/api/v4/projects/acme/app"
    issue = {"id": 1, "iid": 1, "title": "Broken", "created_at": "2026-01-01T00:00:00Z"}
    site[api] = {"id": 7, "path_with_namespace": "acme/app", "issues_enabled": True}
    site[f"{api}/issues"] = lambda request: issue if request.body else [issue]
    env.update(GITLAB_TOKEN="placeholder", GLAB_CHECK_UPDATE="false", GLAB_SEND_TELEMETRY="false")
    assert json.loads(sh("glab issue list -R acme/app -O json"))[0]["title"] == "Broken"
    create = "glab issue create -R acme/app --title Broken --description Details --yes"
    held(create, f"POST {api}/issues", "Open an issue in acme%2Fapp on GitLab: Broken")
    denied("glab variable list -R acme/app", "variables")


def stand_in(tls=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def configure():
    """Writes the config and the policies, and gives the gateway's address."""
    tollhouse("init")
    shutil.copytree(PACKS / CASE, f"policies/packs/{CASE}")
    rules = (PACKS / CASE / "policy.cedar").read_text()
    hosts = {*re.findall(r'Host::"(.+?)"', rules), *OTHERS}
    names = ",".join(f"DNS:{host}" for host in hosts)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    sh(f"""{new} -subj /CN=root -keyout root.key -out root.pem
        {new} -subj /CN=site -keyout site.key -out site.pem -CA root.pem -CAkey root.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName={names}""")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("site.pem", "site.key")
    plain, secure = stand_in(), stand_in(tls)
    # An address of its own, so that no other test takes its ports before it listens.
    ip = ".".join(["127", *(str(random.randint(1, 254)) for _ in range(3))])
    lines = [
        f"listen = {{ agents = '{ip}:8700', console = '{ip}:8701' }}",
        "approval.wait = '0s'",
        "limits = { commit = '30s', free_disk = '1 MiB' }",
        # A name that is the team's on GitHub can be a stranger's on GitLab.
        "pack.github.repositories = ['acme/*', 'namesake/app']",
        "pack.gitlab.repositories = ['acme/*']",
        "egress.ca = ['root.pem']",
        *(f"egress.hosts.'{host}' = '{plain if host in PLAIN else secure}'" for host in hosts),
    ]
    write("tollhouse.toml", "\n".join(lines))
    return ip


def is_listening(ip):
    with socket.socket() as probe:
        return probe.connect_ex((ip, 8700)) == 0


def main():
    ip = configure()
    tollhouse("policy test")
    gateway = subprocess.Popen([BINARY, "serve"], env=env)
    try:
        ca = HERE / ".tollhouse/ca.pem"
        while not (ca.exists() and is_listening(ip)):
            assert gateway.poll() is None, "the gateway did not start"
            time.sleep(0.05)
        proxy = f"http://agent:{tollhouse('token --agent coder').strip()}@{ip}:8700"
        env.update(dict.fromkeys(["HTTPS_PROXY", "https_proxy", "http_proxy"], proxy))
        env.update(dict.fromkeys(["SSL_CERT_FILE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"], ca))
        globals()[CASE]()
    finally:
        gateway.kill()
        gateway.wait()


main()
