"""Calls that are signed for AWS or read for Kubernetes, tokens for many actors, and large transfers."""

import asyncio
import json
import os
import secrets
import socket
import statistics
import subprocess
import time
from pathlib import Path

import batch
from cases import BULK_BYTES, CALL, SHIPPED, Cases, request
from loopback import serving
from rig import CORES, Rig, free_port, listens, row, table
from tollhouse import Gateway

SIGNATURE = (
    "authorization: AWS4-HMAC-SHA256 Credential=A/20300101/us-east-1/s3/aws4_request,"
    " SignedHeaders=host, Signature=0\r\n"
)
KEY_ID, SECRET = "the-benchmarks-key-id", "the-benchmarks-secret-key"
UPLOAD_BYTES = 1_000_000_000
TOOLS = Path(os.environ["TOLLHOUSE_TEST_TOOLS"]) / "cloud/conda/bin"


def gateway_with(rig: Rig, binary: str, pack: str, settings: str) -> Gateway:
    (rig.folder / "aws-secret").write_text(SECRET)
    gateway = Gateway(rig, binary, settings=settings)
    if pack:
        gateway.cli("init", "--pack", pack)
        (gateway.folder / "policies/starter.cedar").unlink()
    return gateway


def aws_settings(port: int) -> str:
    keys = f'access_key_id = "{KEY_ID}", secret_access_key = "${{file:../aws-secret}}"'
    credential = f'{{ host = "localhost:{port}", aws = {{ {keys} }} }}'
    return f'credential = [{credential}]\npack.aws.buckets = ["query", "bench"]'


def small_calls(rig: Rig, binary: str, tokens: list[str]) -> None:
    """The upstream answers whatever is asked, so the packs' own holds are left out of force."""
    table("Small calls in an intercepted tunnel", "", "Calls/s", "CPU µs a call")
    host = f"localhost:{rig.https_port}"
    cluster = f'egress.kubernetes.bench.url = "https://{host}"'
    for name, pack, settings, header in [
        ("Plain", "", "", ""),
        ("Signed, under the pack aws", "aws", aws_settings(rig.https_port), SIGNATURE),
        ("Under the pack kubernetes", "kubernetes", cluster, ""),
    ]:
        gateway = gateway_with(rig, binary, pack, settings)
        rules = gateway.folder / "policies/rules.cedar"
        rules.write_text(
            rules.read_text().replace('== Effect::"irreversible"', '== Effect::"write"')
        )
        with gateway.running(tokens) as (process, cases):
            call = request("POST /query", host, header, CALL)
            plan = {**cases.intercepted(), "requests": [call], "expect": SHIPPED}
            rig.measure(process, plan, seconds=1)
            result = rig.measure(process, plan)
            row(name, result.rate, result.cpu_micros)


def upload(rig: Rig, binary: str, tokens: list[str]) -> None:
    """The AWS CLI to MinIO over TLS, with both cores shared."""
    folder, port = rig.folder / "minio", free_port()
    (folder / "data/bench").mkdir(parents=True)
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*make.split(), *names], cwd=folder, check=True, capture_output=True)
    with (folder / "file").open("wb") as file:
        file.writelines(os.urandom(UPLOAD_BYTES // 100) for _ in range(100))
    gateway = gateway_with(rig, binary, "aws", aws_settings(port))
    config = gateway.folder / "tollhouse.toml"
    text = config.read_text().replace("../upstream.pem", "../minio/public.crt")
    config.write_text(text.replace(f"localhost:{rig.https_port}", f"localhost:{port}"))
    everywhere = ["taskset", "-c", ",".join(map(str, CORES))]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "AWS_REGION": "us-east-1"}
    keys = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off"}
    server = [*everywhere, str(TOOLS / "minio"), "server", "data", "--certs-dir", "."]

    def seconds(variables: dict[str, str]) -> float:
        copy = ["s3", "cp", "--quiet", "file", "s3://bench/", "--endpoint-url"]
        command = [*everywhere, str(TOOLS / "aws"), *copy, f"https://localhost:{port}"]
        began = time.monotonic()
        subprocess.run(command, cwd=folder, env=env | variables, check=True)
        return time.monotonic() - began

    with subprocess.Popen(
        [*server, "--address", f"127.0.0.1:{port}"],
        cwd=folder,
        env=env | keys | {"MINIO_BROWSER": "off"},
        stderr=subprocess.DEVNULL,
    ) as minio:
        try:
            while not listens(port) and minio.poll() is None:
                time.sleep(0.1)
            with gateway.running(tokens, every_core=True) as (process, cases):
                direct = {"AWS_CA_BUNDLE": "public.crt", "AWS_SECRET_ACCESS_KEY": SECRET}
                through = {
                    "AWS_CA_BUNDLE": str(cases.root),
                    "AWS_SECRET_ACCESS_KEY": "placeholder",
                    "HTTPS_PROXY": f"http://agent:{tokens[0]}@127.0.0.1:{process.port}",
                }
                both = [
                    direct | {"AWS_ACCESS_KEY_ID": KEY_ID},
                    through | {"AWS_ACCESS_KEY_ID": "A"},
                ]
                times = zip(*([seconds(it) for it in both] for _ in range(3)), strict=True)
                rates = [UPLOAD_BYTES / 1e6 / statistics.median(it) for it in times]
                table("A multipart upload of 1 GB", "Direct MB/s", "Through it", "Its peak MB")
                row(*rates, process.peak_megabytes())
        finally:
            minio.terminate()


async def bulk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.readline()
    piece = os.urandom(1 << 20)
    for _ in range(BULK_BYTES // len(piece)):
        writer.write(piece)
        await writer.drain()


def tcp(rig: Rig, binary: str, tokens: list[str]) -> None:
    with serving(bulk) as port:
        download(rig, binary, tokens, port)


def download(rig: Rig, binary: str, tokens: list[str], server: int) -> None:
    target = f"localhost:{server}"
    gateway = gateway_with(rig, binary, "", f'egress.tcp = ["{target}"]')
    effect = '[[effect]]\nhost = "localhost"\nmethod = "tcp"\nis = "write"'
    (gateway.folder / "policies/effects.toml").write_text(effect)
    table("Plain TCP", "", "Download MB/s")
    with gateway.running(tokens) as (process, _):
        connect = request(
            f"CONNECT {target}", target, f"proxy-authorization: Bearer {tokens[0]}\r\n"
        )
        for name, port in [("Direct", server), ("Through it", process.port)]:
            with socket.create_connection(("127.0.0.1", port)) as stream:
                if port == process.port:
                    stream.sendall(connect.encode())
                    assert b" 200 " in stream.recv(1000)
                began, left, space = time.monotonic(), BULK_BYTES, bytearray(1 << 20)
                stream.sendall(b"send\n")
                while left > 0:
                    received = stream.recv_into(space)
                    assert received
                    left -= received
                row(name, BULK_BYTES / 1e6 / (time.monotonic() - began))


async def token_endpoint(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while True:
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        await reader.readexactly(int(head.split("content-length: ")[1].split()[0]))
        body = json.dumps({"access_token": secrets.token_urlsafe(750), "expires_in": 3600})
        writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        await writer.drain()


def exchange(rig: Rig, binary: str, tokens: list[str]) -> None:
    """Each actor gets a token of 1,000 bytes, which is then searched for in all traffic."""
    table("Exchanged tokens", "Actors", "A new actor's first call, CPU ms", "A later call, CPU µs")
    with serving(token_endpoint, rig.folder / "minio") as port:
        place = f'host = "localhost:{rig.http_port}", path = "/api"'
        source = f'exchange.token_url = "https://localhost:{port}/"'
        settings = f"credential = [{{ {place}, {source} }}]"
        gateway = gateway_with(rig, binary, "", settings)
        config = gateway.folder / "tollhouse.toml"
        config.write_text(config.read_text().replace("../upstream.pem", "../minio/public.crt"))
        with gateway.running(tokens) as (process, _):
            for first, last in [(0, 10), (10, 100), (100, 490)]:
                before = process.cpu_seconds()
                calls = Cases(rig, tokens[first:last], "/route/api").route()["requests"]
                batch.send(process, calls, 200, "has shipped")
                each = (process.cpu_seconds() - before) * 1000 / (last - first)
                later = rig.measure(process, Cases(rig, tokens[:last], "/route/api").route())
                row(last, f"{each:.1f}", later.cpu_micros)


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    for part in (small_calls, upload, tcp, exchange):
        part(rig, binary, tokens)
