"""What `tollhouse run` adds to a command, in an empty folder and in a large checkout."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from rig import Rig, row, table
from tollhouse import Gateway

FILES = 100_000
TURNS = 21


def millis(command: list[str], folder: Path, user_state: Path) -> float:
    variables = {**os.environ, "XDG_STATE_HOME": str(user_state)}
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
    return (time.perf_counter() - began) * 1000


def make_checkout(folder: Path, files: int) -> None:
    folder.mkdir()
    for n in range(files):
        file = folder / f"part-{n // 1000}/module-{n // 20}/file-{n}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"line of file {n}\n" * 50)
    (folder / ".gitignore").write_text("target/\n*.log\n")
    script = """git init -q; git add .; git config gc.auto 0
        git -c user.name=Benchmark -c user.email=benchmark@example.com commit -qm first; git gc -q"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    # Files that have only just changed are read again by both git and Tollhouse.
    time.sleep(3)


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    gateway = Gateway(rig, binary)
    config = str(gateway.folder / "tollhouse.toml")
    run = [binary, "--config", config, "run", "--agent", "coder", "--", "true"]
    user_state = rig.folder / "user-state"
    # Both git and Tollhouse read a folder on every core.
    cores = os.sched_getaffinity(0)
    with gateway.running(tokens):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        table("Runs", "Files", "First run, ms", "Later runs, ms", "git status, ms")
        for files in (0, 5000, FILES):
            folder = rig.folder / f"checkout-{files}"
            make_checkout(folder, files)
            first = millis(run, folder, user_state)
            turns = [
                [millis(command, folder, user_state) for command in (run, ["git", "status"])]
                for _ in range(TURNS)
            ]
            later, status = map(statistics.median, zip(*turns, strict=True))
            row(files, *(f"{figure:.0f}" for figure in (first, later, status)))
    os.sched_setaffinity(0, cores)
