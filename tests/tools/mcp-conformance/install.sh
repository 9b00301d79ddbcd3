# shellcheck shell=bash
# The suite's npm package has no server to test. The Python SDK's source distribution has one.
venv/bin/pip download -q --no-deps --no-binary mcp mcp==2.3.0
echo '8b147a50441cf059dc88c684e0aeed3687f0aa0f39c6cde7b90330effd2b34d8  mcp-2.3.0.tar.gz' | sha256sum -c --quiet
tar -xzOf mcp-2.3.0.tar.gz mcp-2.3.0/examples/servers/everything-server/mcp_everything_server/server.py >fixture.py
rm mcp-2.3.0.tar.gz
