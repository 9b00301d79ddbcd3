"""Inside a network namespace: a name server that knows no name, and an HTTPS server.

It prints each name that it is asked for, and each path.
"""

import http.server
import socket
import ssl
import threading


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print("path", self.path, flush=True)
        self.send_response(200)
        self.send_header("content-length", "6")
        self.end_headers()
        self.wfile.write(b"hello\n")


plain = http.server.ThreadingHTTPServer(("127.0.0.1", 9080), Site)
secure = http.server.ThreadingHTTPServer(("127.0.0.1", 9443), Site)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("site.pem")
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
for server in (plain, secure):
    threading.Thread(target=server.serve_forever, daemon=True).start()

names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("127.0.0.1", 53))
print("ready", flush=True)
while True:
    query, client = names.recvfrom(1232)
    print("name", query[12:], flush=True)
    names.sendto(query[:2] + b"\x81\x83" + query[4:], client)
