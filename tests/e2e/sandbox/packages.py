"""Writes one small package for each package manager into the working folder, to be served."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile
from pathlib import Path

SITE = "https://packages.test"


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def python():
    wheel = "sample-1.0-py3-none-any.whl"
    info = {
        "METADATA": "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    files = {f"sample-1.0.dist-info/{name}": text for name, text in info.items()}
    write(f"simple/sample/{wheel}", zipped({"sample.py": "", **files}))
    write("simple/sample/index.html", f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')


def npm():
    manifest = {"name": "sample", "version": "1.0.0"}
    write("npm/sample.tgz", tarred({"package/package.json": json.dumps(manifest)}))
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{SITE}/npm/sample.tgz"}}}
    listing = {"name": "sample", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    write("npm/sample", json.dumps(listing))


def cargo():
    manifest = '[package]\nname = "sample"\nversion = "1.0.0"\n'
    crate = tarred({"sample-1.0.0/Cargo.toml": manifest, "sample-1.0.0/src/lib.rs": ""})
    write("cargo/sample/1.0.0/download", crate)
    write("cargo/config.json", json.dumps({"dl": f"{SITE}/cargo"}))
    entry = {"name": "sample", "vers": "1.0.0", "deps": [], "features": {}}
    write("cargo/sa/mp/sample", json.dumps({**entry, "cksum": hashlib.sha256(crate).hexdigest()}))


def go():
    module = "module example.test/sample\n"
    version = "go/example.test/sample/@v/v1.0.0"
    write(f"{version}.info", json.dumps({"Version": "v1.0.0"}))
    write(f"{version}.mod", module)
    write(f"{version}.zip", zipped({"example.test/sample@v1.0.0/go.mod": module}))


def maven():
    write(
        "maven/test/sample/1/sample-1.pom",
        "<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId>"
        "<artifactId>sample</artifactId><version>1</version><packaging>pom</packaging></project>",
    )


def apt():
    write("apt/Packages", "Package: sample\nVersion: 1\nArchitecture: all\nFilename: ./a.deb\n")


def git():
    script = """git init -qb main source; git -C source commit -q --allow-empty -m first
        git clone -q --bare source app.git; git -C app.git update-server-info"""
    subprocess.run(["sh", "-ec", script], check=True)


write("hello", "hello")
write("v1/balance", json.dumps({"object": "balance", "note": "hello"}))
for kind in (python, npm, cargo, go, maven, apt, git):
    kind()
