"""Serves loopback from a process of its own, so that it does not wait for the client."""

import asyncio
import multiprocessing
import selectors
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


@contextmanager
def serving(handler: Handler, certificate: Path | None = None) -> Iterator[int]:
    """Yields the port. `certificate` is a folder with public.crt and private.key."""
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate / "public.crt", certificate / "private.key")

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            await handler(reader, writer)
        writer.close()

    def serve() -> None:
        # epoll rounds a timer up to whole milliseconds, and select does not.
        loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
        loop.run_until_complete(asyncio.start_server(converse, sock=listener, ssl=tls))
        loop.run_forever()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        child = multiprocessing.get_context("fork").Process(target=serve)
        child.start()
        try:
            yield listener.getsockname()[1]
        finally:
            child.terminate()
            child.join()
