"""The overview, the lists and a run's story, on a log of ten million records."""

import json
import sqlite3
import subprocess
import time
from base64 import urlsafe_b64encode
from contextlib import closing

import batch
import databases
from cases import Cases, request
from console import Console
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filled import listed, median_millis
from holds import NO_WAIT
from rig import ACTORS, Process, Rig, row, table
from tollhouse import Gateway

RUNS = 100_000
# Each leaves two records.
CALLS_A_RUN = 50
AGENTS, PEOPLE = 200, 5000
HOLDS_A_WAVE, DENIALS_A_WAVE = 100, 200
TURNS = 5

ISSUER = (
    'issuer = [{ name = "launcher", url = "https://launcher.invalid", audience = "tollhouse",'
    ' jwks = "../jwks.json", agent = "sub", actor = "run", person = "for", bare = true }]'
)
KEY = Ed25519PrivateKey.generate()


def encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def token(run: int) -> str:
    """Signed here, since a command for each would take longer than all the calls."""
    claims = {
        "iss": "https://launcher.invalid",
        "aud": "tollhouse",
        "exp": int(time.time()) + 3600,
        "sub": f"agent-{run % AGENTS}",
        "run": f"run-{run}",
        "for": f"person-{run % PEOPLE}",
        "groups": ["support"],
        "task": f"Look into ticket {run}.",
    }
    parts = [{"alg": "EdDSA", "kid": "1"}, claims]
    signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
    return f"{signed}.{encode(KEY.sign(signed.encode()))}"


def denial(host: str, token: str) -> str:
    return request(f"GET http://{host}/", host, f"proxy-authorization: Bearer {token}\r\n")


def fill(gateway: Gateway, process: Process, console: Console) -> None:
    """In waves of actors that take turns, so that each run's records lie far apart."""
    rig, rate = gateway.rig, 10_000.0
    for first in range(0, RUNS, ACTORS):
        tokens = [token(run) for run in range(first, first + ACTORS)]
        held = [batch.call("DELETE", "order", it) for it in tokens[:HOLDS_A_WAVE]]
        batch.send(process, held, 428, "pending")
        for hold in console.api("/holds", "holds")["holds"]:
            console.api(f"/holds/{hold['id']}/reject", "rejected", {"digest": hold["digest"]})
        denied = [denial(f"host-{first + n}.test", tokens[n]) for n in range(DENIALS_A_WAVE)]
        batch.send(process, denied, 403, "denied")
        while (missing := (first + ACTORS) * CALLS_A_RUN - gateway.calls) > 0:
            plan = Cases(rig, tokens, "/route/api").route()
            # After a stall the rate reads low, and a long turn would use up the next wave's calls.
            result = rig.measure(process, plan, seconds=min(missing / rate, 1) + 0.1)
            gateway.calls, rate = gateway.calls + result.calls, result.rate


def time_pages(console: Console) -> dict[str, float]:
    pages = {
        "Overview, 24 hours": ("/overview", "hold-irreversible"),
        "Overview, 30 days": ("/overview?period=month", "hold-irreversible"),
        "Agents": ("/agents", "More agents"),
        "An agent": ("/agents/agent-7", "Look into ticket"),
        "Runs": ("/runs", "Look into ticket"),
        "Runs of one person": ("/runs?person=person-7", "Look into ticket"),
        "Runs in a state that none has": ("/runs?state=ended", "No run matches"),
        "A run's first page": (f"/audit/actors/launcher:run-{RUNS // 2 + 7}", "has shipped"),
        "A run's last page": (
            f"/audit/actors/launcher:run-{RUNS // 2 + 7}?before=end",
            "has shipped",
        ),
        "Audit, newest": ("/audit", "data-row"),
    }

    def millis(path: str, text: str) -> float:
        return median_millis(TURNS, lambda _: console.page(path, text))

    return {name: millis(*page) for name, page in pages.items()}


def recount_seconds(gateway: Gateway) -> float:
    """As a migration does."""
    tables = ("counts", "rankings", "runs", "counted_holds", "related")
    forget = "".join(f"DELETE FROM {it};" for it in tables) + "UPDATE logs SET counted = 0;"
    if gateway.postgres:
        subprocess.run(["psql", "-Xqc", forget, gateway.postgres], check=True)
    else:
        with closing(sqlite3.connect(gateway.folder / ".tollhouse/tollhouse.db")) as store:
            store.executescript(forget)
    began = time.perf_counter()
    gateway.cli("agents")
    return time.perf_counter() - began


def times_on(rig: Rig, binary: str, postgres: str | None) -> dict[str, float]:
    gateway = Gateway(rig, binary, postgres=postgres, settings=f"{NO_WAIT}\n{ISSUER}")
    with gateway.running([]) as (process, _):
        console = Console(gateway)
        fill(gateway, process, console)
        times = time_pages(console)
    times["Counting it all again"] = recount_seconds(gateway) * 1000
    agents = listed(gateway, "agents")
    counted = sum(it["runs"] for it in agents), sum(it["counts"]["allowed"] for it in agents)
    if counted != (RUNS, gateway.calls):
        raise SystemExit(f"{RUNS} runs made {gateway.calls} calls, but the counts say {counted}.")
    return times


def measure(rig: Rig, binary: str, postgres: str) -> None:
    public = encode(KEY.public_key().public_bytes_raw())
    key = {"kty": "OKP", "crv": "Ed25519", "kid": "1", "x": public}
    (rig.folder / "jwks.json").write_text(json.dumps({"keys": [key]}))
    for store, url in [("SQLite", None), ("PostgreSQL", databases.empty(postgres))]:
        times = times_on(rig, binary, url)
        table(f"{RUNS:,} runs of {CALLS_A_RUN} calls", "Median ms", store)
        for name, millis in times.items():
            row(name, millis)
