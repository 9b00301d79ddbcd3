"""Proofs over all the packs, and imports of the OpenAPI documents that are given."""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from rig import Rig, row, table
from tollhouse import Gateway

PACKS = Path(__file__).parents[2] / "policies/packs"
OWN_PATH = {"/query": {"post": {"operationId": "query"}}}


def seconds(binary: str, folder: Path, *words: str, status: int = 0) -> str:
    began = time.monotonic()
    ran = subprocess.run([binary, *words], cwd=folder, capture_output=True, text=True, check=False)
    if ran.returncode != status:
        raise SystemExit(f"{words} exited with {ran.returncode}: {ran.stdout[-2000:]}{ran.stderr}")
    return f"{time.monotonic() - began:.1f}"


def proofs(rig: Rig, binary: str) -> None:
    folder = Path(tempfile.mkdtemp(dir=rig.folder))
    seconds(binary, folder, "init", "--pack", ",".join(it.name for it in PACKS.glob("*/")))
    shutil.copytree(folder / "policies", folder / "wider")
    for file in (folder / "wider").glob("packs/*/policy.cedar"):
        file.write_text(file.read_text().replace('/*"', '*"'))
    table("All packs together", "", "Seconds")
    row("`diff`, unchanged", seconds(binary, folder, "policy", "diff", "policies"))
    row("`diff`, widened", seconds(binary, folder, "policy", "diff", "policies", "wider", status=1))
    row("`check`", seconds(binary, folder, "policy", "check", "--strict"))


def with_document(rig: Rig, binary: str, document: dict[str, object]) -> Gateway:
    """The load's one call is then an operation among the document's."""
    gateway = Gateway(rig, binary)
    (gateway.folder / "api.json").write_text(json.dumps(document))
    url = f"http://localhost:{rig.http_port}/api"
    gateway.cli("policy", "import", "openapi", "api.json", "--name", "api", "--url", url)
    effects = gateway.folder / "policies/apis/api/effects.toml"
    effects.write_text(effects.read_text().replace('is = "irreversible"', 'is = "read"'))
    return gateway


def imports(rig: Rig, binary: str, tokens: list[str], files: list[Path]) -> None:
    columns = (
        "Operations",
        "Import, s",
        "`check --strict`, s",
        "CPU µs a call",
        "With one operation",
    )
    table("OpenAPI", "Document", *columns)
    small = with_document(rig, binary, {"openapi": "3.0.0", "paths": OWN_PATH})
    for file in files:
        folder = Path(tempfile.mkdtemp(dir=rig.folder))
        words = (
            "policy",
            "import",
            "openapi",
            str(file.resolve()),
            "--url",
            "https://api.example.com",
        )
        took = (
            seconds(binary, folder, *words),
            seconds(binary, folder, "policy", "check", "--strict"),
        )
        count = next(folder.glob("policies/apis/*/effects.toml")).read_text().count("[[effect]]")
        document = json.loads(file.read_text())
        large = with_document(rig, binary, document | {"paths": document["paths"] | OWN_PATH})
        with large.running(tokens) as one, small.running(tokens) as other:
            rounds = [
                [rig.measure(it, cases.route(), seconds=1).cpu_micros for it, cases in (one, other)]
                for _ in range(7)
            ]
        row(
            file.name,
            count,
            *took,
            *(f"{statistics.median(it):.1f}" for it in zip(*rounds, strict=True)),
        )


def measure(rig: Rig, binary: str, tokens: list[str], files: list[Path]) -> None:
    proofs(rig, binary)
    imports(rig, binary, tokens, files)
