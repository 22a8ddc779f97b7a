"""Stands in for a model server: it listens at once, but fails every request until it has loaded."""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOAD_SECONDS = float(os.environ.get("LOAD_SECONDS", "3"))
LOADED_AT = time.monotonic() + LOAD_SECONDS


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path == "/healthz":
            self.answer(200, "alive")
        elif time.monotonic() < LOADED_AT:
            self.answer(503, "still loading")
        else:
            revision = os.environ.get("K_REVISION", "the app")
            self.answer(200, f"Hello from {revision}, which took {LOAD_SECONDS:g} s to load.")

    def answer(self, status, text):
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code="-", size="-"):
        if self.path not in ("/started", "/healthz"):
            print(self.command, self.path, code, flush=True)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler)
    print(f"loading for {LOAD_SECONDS:g} s", flush=True)
    server.serve_forever()
