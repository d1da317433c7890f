"""A stand-in for the upload side of the Hugging Face hub, on loopback."""

import base64
import contextlib
import json
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import serving

TOKEN = "hf_for_the_stand_in"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        status, content = self.answer(self.path.partition("?")[0], body) if is_known else (401, {"error": "Bad token"})
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def answer(self, path, body):
        hub = self.server
        if path == "/api/whoami-v2":
            return 200, {"name": "owner", "type": "user"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            if request["organization"] != "owner":
                return 403, {"error": "You may not create a model under this namespace"}
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, {})
            hub.is_private.setdefault(name, request.get("private") or request.get("visibility") == "private")
            return status, {"url": f"{hub.url}/{name}"}
        owner, name, action, *_ = [*path.removeprefix("/api/models/").split("/"), None]
        if (files := hub.repositories.get(f"{owner}/{name}")) is None:
            return 404, {"error": "Repository not found"}
        if action == "tree":
            return 200, [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files.items()]
        if action == "preupload":  # every file goes into the commit itself, and none to a separate store
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        assert action == "commit"
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return 200, {"commitUrl": f"{hub.url}/{owner}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub_server():
    """Serve during the block. `repositories` holds the files of each repository by their names."""
    with serving(_Handler) as server:
        server.repositories = {}
        server.is_private = {}
        yield server
