"""The other proxies, each doing as little as it can: no identity, rules, cache or log."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from cases import Cases
from rig import Process, Rig, free_port, proxy

Running = Iterator[tuple[Process, Cases]]


@contextmanager
def nginx(rig: Rig, tokens: list[str]) -> Running:
    port, folder = free_port(), rig.folder
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; keepalive_requests 100000000;
            {" ".join(f"{kind}_temp_path {folder}/nginx;" for kind in kinds)}
            upstream one {{
                server 127.0.0.1:{rig.http_port}; keepalive 128; keepalive_requests 100000000;
            }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://one; proxy_http_version 1.1; proxy_set_header Connection "";
                    client_max_body_size 0; proxy_request_buffering off; client_body_buffer_size 64k;
                    proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
                }}
            }}
        }}""")
    command = ["nginx", "-e", "stderr", "-c", str(folder / "nginx.conf")]
    with proxy(command, port, folder / "nginx.log") as process:
        yield process, Cases(rig, tokens, "")


@contextmanager
def squid(rig: Rig, tokens: list[str], tuned: bool = False) -> Running:
    """Unless it is `tuned`, Squid opens a new upstream connection for each POST."""
    port, file = free_port(), rig.folder / "squid.conf"
    settings = (
        f"http_port 127.0.0.1:{port}; acl upstream dst 127.0.0.1; http_access allow upstream;"
        "http_access deny all; cache deny all; access_log none; cache_log /dev/null;"
        "pid_filename none; pinger_enable off; shutdown_lifetime 0 seconds; cache_mem 8 MB;"
        "visible_hostname localhost; dns_nameservers 127.0.0.1; udp_incoming_address 127.0.0.1;"
        "max_filedescriptors 4096"
    )
    if tuned:
        settings += "; server_pconn_for_nonretriable allow all"
    file.write_text("".join(f"{line.strip()}\n" for line in settings.split(";")))
    with proxy(["squid", "-N", "-f", str(file)], port, rig.folder / "squid.log") as process:
        yield process, Cases(rig, tokens, f"http://localhost:{rig.http_port}")


@contextmanager
def mitmproxy(rig: Rig, tokens: list[str]) -> Running:
    port, folder = free_port(), rig.folder / "mitmproxy"
    command = ["mitmdump", "-q", "--listen-host", "127.0.0.1", "--listen-port", str(port)]
    for setting in (
        f"confdir={folder}",
        f"ssl_verify_upstream_trusted_ca={rig.folder}/upstream.pem",
        "stream_large_bodies=1m",
    ):
        command += ["--set", setting]
    with proxy(command, port, rig.folder / "mitmproxy.log") as process:
        base = f"http://localhost:{rig.http_port}"
        yield process, Cases(rig, tokens, base, root=folder / "mitmproxy-ca-cert.pem")


@contextmanager
def agentgateway(rig: Rig, tokens: list[str], binary: str) -> Running:
    port, file = free_port(), rig.folder / "agentgateway.yaml"
    route = {"backends": [{"host": f"127.0.0.1:{rig.http_port}"}]}
    own = {f"{name}Addr": f"127.0.0.1:{free_port()}" for name in ("admin", "stats", "readiness")}
    binds = [{"port": port, "listeners": [{"routes": [route]}]}]
    file.write_text(json.dumps({"config": own, "binds": binds}))
    command = ["env", "RUST_LOG=warn", binary, "-f", str(file)]
    with proxy(command, port, rig.folder / "agentgateway.log") as process:
        yield process, Cases(rig, tokens, "")
