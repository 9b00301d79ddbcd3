"""The requests of each case, as every proxy gets them."""

import json
from dataclasses import dataclass
from pathlib import Path

from rig import Plan, Rig

CALL = json.dumps(
    {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "find_order", "arguments": {"order": "123", "limit": 10}},
    }
)
SHIPPED = ["has shipped", 0]
BULK_BYTES = 256 << 20


def request(line: str, host: str, credential: str, body: str = "") -> str:
    headers = "accept: application/json, text/event-stream\r\n"
    if body:
        headers += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
    return f"{line} HTTP/1.1\r\nhost: {host}\r\n{credential}{headers}\r\n{body}"


@dataclass
class Cases:
    """`base` is what precedes an upstream's path: a route, a whole URL or nothing."""

    rig: Rig
    tokens: list[str]
    base: str
    mcp_path: str | None = None
    root: Path | None = None

    def plain(self, line: str, expect: list[object], body: str = "") -> Plan:
        host = f"localhost:{self.rig.http_port}"
        bearers = (f"authorization: Bearer {token}\r\n" for token in self.tokens)
        return {"requests": [request(line, host, b, body) for b in bearers], "expect": expect}

    def mcp(self) -> Plan:
        return self.plain(f"POST {self.mcp_path or self.base + '/mcp'}", SHIPPED, CALL)

    def route(self) -> Plan:
        return self.plain(f"POST {self.base}/query", SHIPPED, CALL)

    def events(self) -> Plan:
        return self.plain(f"GET {self.base}/events", ["event 20", 0])

    def bulk(self) -> Plan:
        return self.plain(f"GET {self.base}/bulk", ["", BULK_BYTES])

    def intercepted(self) -> Plan:
        host = f"localhost:{self.rig.https_port}"
        bearers = (f"proxy-authorization: Bearer {token}\r\n" for token in self.tokens)
        return {
            "tunnels": [[request(f"CONNECT {host}", host, b) for b in bearers], str(self.root)],
            "requests": [request("POST /query", host, "", CALL)],
            "expect": SHIPPED,
        }

    def new_tunnel(self) -> Plan:
        return {**self.intercepted(), "reconnect": True}
