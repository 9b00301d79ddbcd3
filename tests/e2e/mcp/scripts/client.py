"""Official Python clients with default settings, driven by lines of JSON.

usage: client.py KIND BASE_URL TOKEN SERVER...

A line is [server, tool, arguments], or [server] for its tools. The answer is one line.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack


async def first(stack, url, headers):
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client

    http = await stack.enter_async_context(create_mcp_http_client(headers))
    read, write, _ = await stack.enter_async_context(streamable_http_client(url, http_client=http))
    session = await stack.enter_async_context(ClientSession(read, write))
    await session.initialize()
    return session


async def second(stack, url, headers):
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client

    http = await stack.enter_async_context(create_mcp_http_client(headers))
    return await stack.enter_async_context(Client(streamable_http_client(url, http_client=http)))


async def agents(stack, url, headers):
    from agents import set_tracing_disabled
    from agents.mcp import MCPServerStreamableHttp

    set_tracing_disabled(True)
    return await stack.enter_async_context(
        MCPServerStreamableHttp({"url": url, "headers": headers})
    )


async def main(kind, base, token, *servers):
    connect = {"first": first, "second": second, "agents": agents}[kind]
    headers = {"Authorization": f"Bearer {token}"}
    async with AsyncExitStack() as stack:
        clients = {name: await connect(stack, f"{base}/{name}", headers) for name in servers}
        while line := await asyncio.to_thread(sys.stdin.readline):
            server, *call = json.loads(line)
            if call:
                result = await clients[server].call_tool(*call)
                answer = {
                    "result": result.model_dump(mode="json", by_alias=True, exclude_none=True)
                }
            else:
                listed = await clients[server].list_tools()
                answer = [tool.name for tool in getattr(listed, "tools", listed)]
            print(json.dumps(answer), flush=True)


asyncio.run(main(*sys.argv[1:]))
