"""A stand-in for Agent Substrate's control plane, on a real gRPC server with mutual TLS.

It answers GetActor from actors.json in the working folder, and prints its port.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def field(number, value):
    """One protobuf field, for a number or a length below 128."""
    if isinstance(value, int):
        return bytes([number << 3, value])
    value = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(value)]) + value


def reference(atespace, name):
    return field(1, atespace) + field(2, name)


def get_actor(request, context):
    for actor in json.loads(Path("actors.json").read_text()):
        named = reference(actor["atespace"], actor["name"])
        if request != field(1, named):
            continue
        if actor["state"] is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the database is down")
        return (
            field(1, named + field(3, actor["uid"]) + field(4, 7))
            + field(2, reference(actor["atespace"], "coder"))
            + field(5, field(1, actor["state"]))
        )
    context.abort(grpc.StatusCode.NOT_FOUND, "actor not found")


methods = {"GetActor": grpc.unary_unary_rpc_method_handler(get_actor)}
service = grpc.method_handlers_generic_handler("substrate.ateapi.v1.Control", methods)
server = grpc.server(ThreadPoolExecutor(2), [service])
credentials = grpc.ssl_server_credentials(
    [(Path("control.key").read_bytes(), Path("control.pem").read_bytes())],
    root_certificates=Path("services.pem").read_bytes(),
    require_client_auth=True,
)
port = server.add_secure_port("127.0.0.1:0", credentials)
server.start()
print(port, flush=True)
server.wait_for_termination()
