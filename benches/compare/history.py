"""Calls that rules remember, and many actors, each beside plain calls."""

from pathlib import Path

from rig import ACTORS, Process, Result, Rig, row, table
from tollhouse import Gateway

FORBID = "forbid (principal, action, resource);"
RULES = {
    "Plain": "",
    "A budget for each actor": f'@id("b") @budget("100000000") @window("1h") @per("actor") {FORBID}',
    "A budget for each agent": f'@id("b") @budget("100000000") @window("1h") {FORBID}',
    "A label": '@id("l") @label("seen") permit (principal, action, resource);',
}


def database_seconds(data: Path) -> float:
    """Of the server's processes, those that have ended too."""
    server = (data / "postmaster.pid").read_text().split()[0]
    ended = Path(f"/proc/{server}/stat").read_text().rsplit(")")[-1].split()[13:15]
    return Process(int(server), 0).cpu_seconds() + sum(map(int, ended)) / 100


def steady(rig: Rig, gateway: Gateway, tokens: list[str]) -> tuple[Result, object]:
    """With the database server's CPU for a call, if there is one."""
    data = gateway.data_folder()
    with gateway.running(tokens) as (process, cases):
        rig.measure(process, cases.route(), seconds=3)
        before = database_seconds(data) if data else 0
        result = rig.measure(process, cases.route())
        return result, (database_seconds(data) - before) * 1e6 / result.calls if data else ""


def measure(rig: Rig, binary: str, tokens: list[str], postgres: str) -> None:
    columns = ("Calls/s", "Of the plain rate", "CPU µs a call", "Database's CPU µs")
    table("Labels and budgets", "Store and rule", *columns)
    for store, url in (("SQLite", None), ("PostgreSQL", postgres)):
        plain = 0.0
        for name, rule in RULES.items():
            gateway = Gateway(rig, binary, postgres=url)
            (gateway.folder / "policies/history.cedar").write_text(rule)
            result, database = steady(rig, gateway, tokens)
            plain = plain or result.rate
            share = f"{result.rate / plain:.2f}"
            row(f"{store}: {name}", result.rate, share, result.cpu_micros, database)


def many_actors(rig: Rig, binary: str, tokens: list[str]) -> None:
    table("Actors", "Active actors", "Calls/s", "CPU µs a call")
    for some in (tokens, tokens + Gateway(rig, binary).mint(9 * ACTORS)):
        result, _ = steady(rig, Gateway(rig, binary), some)
        row(len(some), result.rate, result.cpu_micros)
