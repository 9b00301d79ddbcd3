"""An SSH server on loopback that lets anyone in, and answers a command with its text. It prints its port."""

import asyncio

import asyncssh


class Open(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


def answer(process):
    process.stdout.write(f"ran {process.command}\n")
    process.exit(0)


async def main():
    key = asyncssh.generate_private_key("ssh-ed25519")
    server = await asyncssh.create_server(
        Open, "127.0.0.1", 0, server_host_keys=[key], process_factory=answer
    )
    print(server.get_port(), flush=True)
    await server.wait_closed()


asyncio.run(main())
