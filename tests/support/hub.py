"""A stand-in for the Hugging Face hub on loopback, with one dataset."""

import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

_COMMIT = "1" * 40


@contextmanager
def serving_dataset(name, folder, home, sent=None, api_calls=None, token=None):
    """Serve a folder as a dataset, and yield the environment that makes a process use it.

    The list `sent` gets the name of a file for each request that reads from it, and `api_calls`
    the path of each request that counts against the API's quota. A `token` makes it private.
    """
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [{"type": "file", "path": n, "size": len(d), "oid": _COMMIT} for n, d in files.items()]

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            path, status, headers = urlparse(self.path).path, 200, {"X-Repo-Commit": _COMMIT}
            file = unquote(path.rpartition("/")[2])
            if api_calls is not None and path.startswith("/api/"):
                api_calls.append(path)
            is_allowed = token is None or self.headers["Authorization"] == f"Bearer {token}"
            if name not in path or not is_allowed:
                status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
            elif re.search(r"/tree/\w+/?$", path):
                body = json.dumps(tree).encode()
            elif "/paths-info/" in path:
                body = json.dumps([entry for entry in tree if entry["path"] in asked]).encode()
            elif path.startswith("/api/") and "/tree/" not in path:
                siblings = [{"rfilename": sibling} for sibling in files]
                body = json.dumps({"id": name, "sha": _COMMIT, "siblings": siblings}).encode()
            elif file in files:
                body = files[file]
                if sent is not None and self.command == "GET":
                    sent.append(file)
                if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            else:
                status, body, headers = 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body), "ETag": _COMMIT}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        # Whatever is not asked of the stand-in goes to it as a proxy, and so stays on loopback.
        proxies = {"https_proxy": address, "HTTPS_PROXY": address, "no_proxy": "127.0.0.1"}
        try:
            yield inherited | proxies | {"HF_ENDPOINT": address, "HF_HOME": str(home)}
        finally:
            server.shutdown()
