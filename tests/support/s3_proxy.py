"""A loopback proxy for S3 that adds latency or faults.

With a delay it also keeps the server's answers, so that a benchmark doesn't time the server. It has
a process of its own, since DALI holds the GIL while it waits for its last requests.
"""

import asyncio
import http.client
import subprocess
import sys
import threading
from collections import deque
from urllib.parse import urlparse


def _refusal(status, code):
    body = f"<Error><Code>{code}</Code></Error>".encode()
    return f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\n\r\n".encode(), body


_REFUSALS = {
    "503": _refusal(503, "SlowDown"),
    "keys": _refusal(403, "InvalidAccessKeyId"),
    "expired": _refusal(400, "ExpiredToken"),
    "forbidden": _refusal(403, "AccessDenied"),
}


class Proxy(subprocess.Popen):
    """The proxy's process, which serves at `url`."""

    def __init__(self, upstream, delay_s=0):
        command = [sys.executable, __file__, upstream, str(delay_s)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.url = self.stdout.readline().strip()

    def plant(self, faults=()):
        """Queue faults, one for each request: "503", "keys", "drop", "cut", "silent" or "none".

        "forbidden:TEXT" and "expired:TEXT" instead refuse every request whose head holds TEXT, and
        "forbidden:!TEXT" every request whose head does not.

        They replace the earlier ones. Return how many of those were left.
        """
        print(*faults, file=self.stdin, flush=True)
        return int(self.stdout.readline())

    def served(self):
        """Return how many requests it has answered so far, and the bytes in their bodies."""
        print("served", file=self.stdin, flush=True)
        requests, size = self.stdout.readline().split()
        return int(requests), int(size)

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


class _Server:
    def __init__(self, upstream, delay_s=0):
        self.faults = deque()
        self.rules = []
        self.requests = self.bytes = 0
        self._upstream = urlparse(upstream).netloc
        self._delay_s = delay_s
        self._answers = {}
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        port = self._loop.run_until_complete(starting).sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, reader, writer):
        try:
            while await self._answer(await reader.readuntil(b"\r\n\r\n"), reader, writer):
                await writer.drain()
            writer.write_eof()  # a forked worker may hold the socket too
        except (asyncio.IncompleteReadError, OSError):
            pass
        writer.close()

    async def _answer(self, request, reader, writer):
        """Answer one request, and return whether to keep the connection open."""
        fault = self.faults.popleft() if self.faults else None
        for refusal, text in self.rules:
            if (text.lstrip("!") in request.decode()) != text.startswith("!"):
                fault = refusal
        if fault == "silent":
            await reader.read()
        if fault in ("silent", "drop"):
            return False
        request_line, *lines = request.decode().strip().split("\r\n")
        fields = (line.partition(": ") for line in lines)
        headers = {name.lower(): value for name, _, value in fields}
        key = request_line, headers.get("range")
        answer = _REFUSALS.get(fault) or self._answers.get(key)
        answer = answer or await asyncio.to_thread(self._ask, request_line, headers)
        if self._delay_s:
            self._answers[key] = answer
            await asyncio.sleep(self._delay_s)
        head, body = answer
        body = b"" if request_line.startswith("HEAD") else body
        self.requests += 1
        self.bytes += len(body)
        writer.write(head + (body[: len(body) // 2] if fault == "cut" else body))
        return fault != "cut"

    def _ask(self, request_line, headers):
        server = http.client.HTTPConnection(self._upstream)
        server.request(*request_line.split()[:2], headers=headers)
        answer = server.getresponse()
        body = answer.read()
        server.close()
        received = {name.lower(): value for name, value in answer.getheaders()}
        sent = {"content-length": len(body)} | received | {"connection": "keep-alive"}
        sent.pop("transfer-encoding", None)
        fields = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
        return f"HTTP/1.1 {answer.status} {answer.reason}\r\n{fields}\r\n".encode(), body


if __name__ == "__main__":
    proxy = _Server(sys.argv[1], float(sys.argv[2]))
    print(proxy.url, flush=True)
    for line in sys.stdin:
        words = line.split()
        if words == ["served"]:
            print(proxy.requests, proxy.bytes, flush=True)
            continue
        proxy.rules = [word.split(":", 1) for word in words if ":" in word]
        left, proxy.faults = len(proxy.faults), deque(word for word in words if ":" not in word)
        print(left, flush=True)
