"""Starts the sidecar many times, and prints its time to be ready and its resident memory.

Ready means that it has fetched the gateway's CA over TLS, has written it, and listens. Exits with
1 if the median time or the largest idle memory misses its target.
"""

import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STARTS = 50
CALLS = 100
READY_MS = 50
IDLE_MB = 15

CONFIG = """
listen = { agents = "127.0.0.1:0", console = "127.0.0.1:0" }
egress.tls = { cert = "listener.pem", key = "listener.key" }
limits.free_disk = "1 MiB"
"""

CERTIFICATE = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1
    -subj /CN=gateway -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    -keyout listener.key -out listener.pem"""


@contextmanager
def running(command: list[str], marker: str) -> Iterator[tuple[int, int]]:
    """Gives the process's id, and the port at the end of its first line that has the marker."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next((line for line in process.stdout or [] if marker in line), None)
            if line is None:
                sys.exit(f"{command[1]} did not start")
            yield process.pid, int(line.rsplit(":", 1)[1])
        finally:
            process.terminate()
            process.communicate()


def memory_mb(pid: int) -> tuple[float, float]:
    """All that is resident, and the part that is not files' pages, which a node's pods share."""
    resident, files = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
    page = os.sysconf("SC_PAGE_SIZE") / 1e6
    return resident * page, (resident - files) * page


def call(port: int) -> None:
    """No rule permits it, so the gateway identifies it, denies it and dials nothing."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "http://api.test/")
    status = connection.getresponse().status
    connection.close()
    if status != 403:
        sys.exit(f"the gateway answered {status} through the sidecar, not 403")


def measure(binary: str) -> bool:
    Path("policies").mkdir()
    Path("tollhouse.toml").write_text(CONFIG)
    subprocess.run(CERTIFICATE.split(), check=True, capture_output=True)
    Path("token").write_bytes(subprocess.check_output([binary, "token", "--agent", "bench"]))
    ready, idle = [], []
    with running([binary, "serve"], "Agents") as (_, gateway):
        sidecar = [binary, "sidecar", f"--gateway=https://127.0.0.1:{gateway}", "--token=token"]
        sidecar += ["--gateway-ca=listener.pem", "--write-ca=ca.pem", "--listen=127.0.0.1:0"]
        for start in range(STARTS):
            began = time.perf_counter()
            with running(sidecar, "ready") as (pid, port):
                ready.append((time.perf_counter() - began) * 1000)
                for _ in range(CALLS if start == 0 else 1):
                    call(port)
                idle.append(memory_mb(pid))
    median, (resident, own) = statistics.median(ready), max(idle)
    print(f"ready: median {median:.1f} ms, slowest {max(ready):.1f} ms (target: {READY_MS} ms)")
    print(f"idle: at most {resident:.1f} MB resident, {own:.1f} MB its own (target: {IDLE_MB} MB)")
    return median < READY_MS and resident < IDLE_MB


if __name__ == "__main__":
    tollhouse = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(0 if measure(tollhouse) else 1)
