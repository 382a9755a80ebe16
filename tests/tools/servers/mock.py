"""mock.py API FOLDER LIMIT PORT [STATEMENT]: a server that cannot be installed for the tests.

STATEMENT plants a fault. It runs before each reply to a POST, and sees `route`, `body`, `reply`,
and `count`, the number of POSTs so far.
"""

import itertools
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import tei_routes
import vllm_routes
from served import RequestError, Served

api, folder, limit, port, *statement = sys.argv[1:]
routes = (tei_routes if api == "tei" else vllm_routes).routes(Served(Path(folder), int(limit)))
if api == "openai":
    routes = {"/v1/embeddings": routes["/v1/embeddings"]}
counter = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(None)

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, body):
        try:
            if self.path not in routes:
                raise RequestError(404, {"detail": "Not Found"})
            names = {"status": 200, "route": self.path, "body": body, "os": os, "time": time}
            names["routes"] = routes
            names["reply"] = routes[self.path](body)
            if body and statement:
                names["count"] = next(counter)
                exec(statement[0], names)
        except RequestError as error:
            names = {"status": error.status, "reply": error.body}
        data = json.dumps(names["reply"]).encode()
        self.send_response(names["status"])
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
