"""Plays Bedrock, Vertex and Foundry, and their logins, before a scripted model.

Usage: python -m clouds_double FOLDER MODEL_URL

It is a proxy that ends TLS itself, so that a client calls the clouds' real host names. It prints
its URL as a line of JSON, then takes each line on stdin as the fault to play, until stdin closes.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from certificates import make_certificates

from .clouds import HOSTS, Clouds
from .wire import Call, Reply

FOLDER = Path(sys.argv[1])
TLS = make_certificates(FOLDER, HOSTS)
CLOUDS = Clouds(sys.argv[2])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_CONNECT(self) -> None:
        self.send_response(200)
        self.end_headers()
        with TLS.wrap_socket(self.connection, server_side=True) as tunnel:
            Handler(tunnel, self.client_address, self.server)
        self.close_connection = True

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = Call(self.command, self.path, headers, body)
        try:
            reply = CLOUDS.answer(call)
        except Reply as refusal:
            reply = refusal
        entry = {"host": call.host, "path": self.path, "headers": headers, "status": reply.status}
        with (FOLDER / "journal").open("a") as journal:
            journal.write(json.dumps(entry) + "\n")
        self.send_response(reply.status)
        for name, value in {**reply.headers, "content-length": str(len(reply.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        # After a HEAD, a client would read a body as the start of the next answer.
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_DELETE = answer


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(json.dumps({"url": f"http://127.0.0.1:{server.server_port}"}))
for line in sys.stdin:
    CLOUDS.fault = json.loads(line)
    print("[]")
