"""Tollhouse with identity, policy, content and the durable record all on."""

import json
import shutil
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cases import Cases
from rig import ACTORS, Process, Rig, free_port, proxy

# These five decide the load's calls. The rest are other teams' rules, as a shared gateway has.
RULES = """
@id("tools") permit (principal in Group::"support", action in Action::"orders/*", resource);
@id("api") permit (principal in Group::"support", action, resource == Host::"localhost");
@id("small-pages") forbid (principal, action == Action::"orders/find_order", resource)
when { context.args has limit && context.args.limit > 100 };
@id("hold-irreversible") @approval("approvers") forbid (principal, action, resource)
when { context.effect == Effect::"irreversible" };
@id("hold-findings") @approval("approvers") forbid (principal, action, resource)
unless { context.findings.isEmpty() };
"""


def other_rule(n: int) -> str:
    return (
        f'@id("rule-{n}") permit (principal in Group::"team-{n % 40}", action == Action::"GET",'
        f' resource == Host::"service-{n}.test") when {{ context.path like "/v1/*" }};\n'
    )


class Gateway:
    """A gateway's folder. All of them share one root secret, and so one set of tokens."""

    def __init__(
        self,
        rig: Rig,
        binary: str,
        policies: int = 100,
        postgres: str | None = None,
        settings: str = "",
    ) -> None:
        self.rig, self.binary, self.postgres = rig, binary, postgres
        self.folder = Path(tempfile.mkdtemp(dir=rig.folder))
        self.port, self.console = free_port(), free_port()
        self.calls = 0
        self.ready_after = 0.0
        upstream = f"http://localhost:{rig.http_port}"
        (self.folder / "tollhouse.toml").write_text(f"""
            {f'database = "{postgres}"' if postgres else ""}
            {settings}
            listen = {{ agents = "127.0.0.1:{self.port}", console = "127.0.0.1:{self.console}" }}
            egress.reach = ["localhost:{rig.https_port}"]
            egress.ca = ["../upstream.pem"]
            route.api.url = "{upstream}/api"
            mcp.orders.url = "{upstream}/mcp"
            effect = [
              {{ host = "localhost", method = "POST", path = "/query", is = "read" }},
              {{ host = "localhost", method = "POST", path = "/api/query", is = "read" }},
            ]""")
        (self.folder / "policies").mkdir()
        rules = RULES + "".join(map(other_rule, range(policies - 5)))
        (self.folder / "policies/rules.cedar").write_text(rules)
        if (rig.folder / "root.key").exists():
            (self.folder / ".tollhouse").mkdir(mode=0o700)
            shutil.copy(rig.folder / "root.key", self.folder / ".tollhouse")
        self.cli("tools", "pin")

    def cli(self, *words: str) -> str:
        return subprocess.check_output([self.binary, *words], cwd=self.folder, text=True)

    def mint(self, actors: int = ACTORS) -> list[str]:
        token = ("token", "--group", "support", "--ttl", "24h", "--agent")
        tokens = [self.cli(*token, f"agent-{n % 20}").strip() for n in range(actors)]
        shutil.copy(self.folder / ".tollhouse/root.key", self.rig.folder)
        return tokens

    @contextmanager
    def running(
        self, tokens: list[str], every_core: bool = False
    ) -> Iterator[tuple[Process, Cases]]:
        command = [self.binary, "--config", str(self.folder / "tollhouse.toml"), "serve"]
        began = time.monotonic()
        with proxy(command, self.port, self.folder / "log", every_core) as process:
            self.get("/readyz")
            self.ready_after = time.monotonic() - began
            root = self.folder / ".tollhouse/ca.pem"
            yield process, Cases(self.rig, tokens, "/route/api", "/mcp/orders", root)

    def get(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return str(direct.open(f"http://127.0.0.1:{self.console}{path}").read().decode())

    def data_folder(self) -> Path | None:
        """PostgreSQL's."""
        show = ["psql", "-XAtc", "SHOW data_directory", self.postgres or ""]
        return Path(subprocess.check_output(show, text=True).strip()) if self.postgres else None

    def stored_bytes(self) -> int:
        if not self.postgres:
            return (self.folder / ".tollhouse/tollhouse.db").stat().st_size
        size = "SELECT pg_database_size(current_database())"
        return int(subprocess.check_output(["psql", "-XAtc", size, self.postgres]))

    def add_model(self) -> None:
        """Anthropic's pack, with a credential, at /route/model."""
        self.cli("init", "--pack", "anthropic")
        (self.folder / "policies/starter.cedar").unlink()
        (self.folder / "key").write_text("a-key-that-only-the-gateway-has-0123456789")
        with (self.folder / "tollhouse.toml").open("a") as config:
            config.write(f"""
                route.model.url = "http://api.anthropic.com"
                egress.hosts."api.anthropic.com" = "127.0.0.1:{self.rig.http_port}"
                [[credential]]
                host = "api.anthropic.com"
                header = "x-api-key"
                value = "${{file:key}}"
                """)

    def check_log(self) -> None:
        """The log verifies, and has a decision for each call that was answered."""
        self.cli("audit", "verify")
        show = [self.binary, "audit", "show", "--no-content", "--json"]
        with subprocess.Popen(show, cwd=self.folder, stdout=subprocess.PIPE) as records:
            assert records.stdout
            # An actor's first MCP call also brings a handshake, which no rule decides.
            decisions = sum(bool(json.loads(line).get("rules")) for line in records.stdout)
        if decisions != self.calls:
            raise SystemExit(f"{self.calls} calls were answered, but the log has {decisions}.")
