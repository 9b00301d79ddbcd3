"""Processes pinned to their cores, and the load that is put on them."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE, LOAD_CORE = CORES[0], CORES[-1]
ACTORS = 1000

Plan = dict[str, Any]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass
class Process:
    """A proxy, with whatever it has forked."""

    pid: int
    port: int

    def family(self) -> list[int]:
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        return [self.pid, *map(int, children)]

    def cpu_seconds(self) -> float:
        stats = (Path(f"/proc/{p}/stat").read_text().rsplit(")")[-1].split() for p in self.family())
        return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def megabytes(self) -> float:
        pages = sum(int(Path(f"/proc/{p}/statm").read_text().split()[1]) for p in self.family())
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def proxy(command: list[str], port: int, log: Path, every_core: bool = False) -> Iterator[Process]:
    with log.open("w") as output:
        pinned = [
            "taskset",
            "-c",
            ",".join(map(str, CORES if every_core else [PROXY_CORE])),
            *command,
        ]
        child = subprocess.Popen(pinned, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not listens(port):
            if child.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.002)
        yield Process(child.pid, port)
    finally:
        child.terminate()
        child.wait()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Result:
    calls: int
    rate: float
    cpu_micros: float
    p50: int
    p99: int


@dataclass
class Rig:
    folder: Path
    load: str
    seconds: float
    http_port: int
    https_port: int

    def measure(
        self,
        target: Process,
        plan: Plan,
        connections: int = 64,
        rate: float | None = None,
        seconds: float | None = None,
    ) -> Result:
        plan = dict(plan)
        reconnect = plan.pop("reconnect", False)
        mode = {"seconds": seconds or self.seconds, "rate": rate, "reconnect": reconnect}
        before = target.cpu_seconds()
        with self.client(target, plan, connections, {"calls": mode}) as got:
            cpu = (target.cpu_seconds() - before) * 1e6 / got["calls"]
            return Result(got["calls"], got["calls"] / got["seconds"], cpu, got["p50"], got["p99"])

    @contextmanager
    def client(self, target: Process, plan: Plan, connections: int, mode: Plan) -> Iterator[Plan]:
        """Yields what the client measured. Connections that stay are open until the block ends."""
        whole = {"port": target.port, "connections": connections, "mode": mode, **plan}
        pipe = subprocess.PIPE
        with subprocess.Popen([self.load], stdin=pipe, stdout=pipe, text=True) as child:
            assert child.stdin and child.stdout
            print(json.dumps(whole), file=child.stdin, flush=True)
            line = child.stdout.readline()
            if not line:
                raise SystemExit("The load failed.")
            yield json.loads(line)


def row(*cells: object) -> None:
    shown = (f"{c:,.0f}" if isinstance(c, int | float) else str(c) for c in cells)
    print("|", " | ".join(shown), "|", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---|" + "--:|" * (len(columns) - 1))
