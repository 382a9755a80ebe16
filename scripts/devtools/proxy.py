"""A loopback proxy that plants a fault in a real server's requests or replies."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

from devtools.paths import Word

Change = Callable[[dict[str, Any]], None]


def changed(body: bytes, change: Change | None) -> bytes:
    if not change or not body.startswith(b"{"):
        return body
    members = json.loads(body)
    change(members)
    return json.dumps(members).encode()


@contextmanager
def proxy(
    flags: Sequence[Word], request: Change | None = None, reply: Change | None = None
) -> Iterator[list[Word]]:
    """Takes the flags that send a check to a server, and gives those that send it to the proxy."""
    option, url, *others = flags

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            sent = changed(self.rfile.read(int(self.headers.get("Content-Length", 0))), request)
            server = HTTPConnection(str(url).removeprefix("http://"))
            server.request(self.command, self.path, sent, {"Content-Type": "application/json"})
            response = server.getresponse()
            body = changed(response.read(), reply)
            self.send_response_only(response.status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [option, f"http://127.0.0.1:{server.server_port}", *others]
        finally:
            server.shutdown()
