"""A hub on loopback that serves each OWNER/NAME/COMMIT folder under a root, and logs its requests.

As on the real one, a large file is a redirect to another host, with its hash in a header.
"""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(sys.argv[1])
LARGE = 50_000


class Hub(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def listing(self, repository, revision):
        if not (folder := ROOT / repository / revision).is_dir():
            return self.reply(404)
        names = sorted(str(it.relative_to(folder)) for it in folder.rglob("*") if it.is_file())
        files = [{"rfilename": name} for name in names]
        self.reply(200, json.dumps({"sha": folder.resolve().name, "siblings": files}).encode())

    def do_GET(self):
        token = self.headers["Authorization"]
        with (ROOT / "log").open("a") as log:
            print(self.command, self.path, token, file=log)
        parts = unquote(self.path).split("/")[1:]
        if "gone" in parts:
            return self.reply(503)
        if parts[0] == "cdn":
            data = ROOT.joinpath(*parts[1:]).read_bytes()
            return self.reply(200, data[::-1] if (ROOT / "corrupt").exists() else data)
        if "private" in parts and token != "Bearer secret":
            return self.reply(401)
        if parts[0] == "api":
            return self.listing("/".join(parts[2:4]), parts[5]) if parts[5:] else self.reply(404)
        name = "/".join(parts[:2] + parts[3:])
        commit = {"X-Repo-Commit": ROOT.joinpath(*parts[:2], parts[3]).resolve().name}
        if len(data := (ROOT / name).read_bytes()) < LARGE:
            return self.reply(200, data, commit | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'})
        linked = {
            "X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"',
            "X-Linked-Size": len(data),
        }
        location = f"http://localhost:{self.server.server_port}/cdn/{name}"
        self.reply(302, headers=commit | linked | {"Location": location})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
