"""Tollhouse as the conformance suite's client. This plays the operator, the browser and an agent.

usage: auth_client.py BINARY SERVER_URL
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

BINARY, URL = sys.argv[1:]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
# Each scenario has a loopback address of its own, so that its gateway's ports are free.
ADDRESS = f"127.{os.getpid() >> 16 & 127 | 128}.{os.getpid() >> 8 & 255}.{os.getpid() & 255}"
MOST_LOGINS = 3


def issuer():
    """What the operator would read in the provider's documentation."""
    metadata = urllib.parse.urljoin(URL, "/.well-known/oauth-protected-resource/mcp")
    return json.load(urllib.request.urlopen(metadata))["authorization_servers"][0]


def settings():
    oauth = {"client_metadata": "https://conformance-test.local/client-metadata.json"}
    oauth |= {key: CONTEXT[key] for key in ("client_id", "client_secret") if key in CONTEXT}
    if "client_id" in CONTEXT:
        oauth["issuer"] = CONTEXT.get("issuer") or issuer()
    if "client-credentials" in os.environ["MCP_CONFORMANCE_SCENARIO"]:
        oauth["grant"] = "client_credentials"
    if "private_key_pem" in CONTEXT:
        Path("client.pem").write_text(CONTEXT["private_key_pem"])
        oauth["private_key"] = "client.pem"
    if assertion := CONTEXT.get("valid_jwt") or CONTEXT.get("idp_id_token"):
        oauth |= {"grant": "jwt_bearer", "assertion": assertion}
    if "idp_client_id" in CONTEXT:
        oauth["idp.client_id"] = CONTEXT["idp_client_id"]
        oauth["idp.token_url"] = CONTEXT["idp_token_endpoint"]
    return oauth


def tollhouse(*words):
    return subprocess.run([BINARY, *words], stdout=subprocess.PIPE, text=True, check=False)


def log_in():
    command = [BINARY, "tools", "login", "suite"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as login:
        for line in login.stdout:
            if line.strip().startswith(b"http"):
                try:
                    urllib.request.urlopen(line.decode().strip()).read()
                except ConnectionError:
                    """It ends as soon as it has refused the answer."""
    if login.returncode:
        sys.exit("the sign-in was refused")


def call():
    """Says whether the server's first tool ran."""
    if tollhouse("tools", "pin").returncode:
        return False
    tools = json.loads(Path("policies/tools/suite.json").read_text())["tools"]
    token = tollhouse("token", "--agent", "suite").stdout.strip()
    params = {"name": f"suite__{next(iter(tools))}"}
    request = urllib.request.Request(
        f"http://{ADDRESS}:8700/mcp",
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode(),
        {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
    )
    with subprocess.Popen([BINARY, "serve"]) as gateway:
        try:
            while gateway.poll() is None:
                try:
                    return not json.load(urllib.request.urlopen(request))["result"].get("isError")
                except urllib.error.URLError:
                    time.sleep(0.05)
        finally:
            gateway.terminate()
    return False


def main():
    oauth = settings()
    Path("policies").mkdir()
    Path("policies/all.cedar").write_text("permit (principal, action, resource);")
    Path("tollhouse.toml").write_text(
        f'listen = {{ agents = "{ADDRESS}:8700", console = "{ADDRESS}:8701" }}\n'
        f'egress.reach = ["localhost:*"]\n[mcp.suite]\nurl = "{URL}"\n'
        + "".join(f"oauth.{key} = {json.dumps(value)}\n" for key, value in oauth.items())
    )
    for _ in range(MOST_LOGINS):
        if "grant" not in oauth:
            log_in()
        if call():
            return
    sys.exit("the tool never ran")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    main()
