"""An OpenAI-compatible judge on loopback, which can be slow, limit its rate and fail."""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import serving


@dataclass
class Request:
    """A request as the server got it. The first has the number 1."""

    number: int
    time: float
    authorization: str
    body: dict

    @property
    def message(self):
        return self.body["messages"][0]["content"]

    @property
    def response(self):
        """The text that is to be judged."""
        return re.search(r"<(response-\w+)>\n(.*)\n</\1>", self.message, re.DOTALL)[2]


def completion(text, finish_reason="stop"):
    """Return the status, the headers and the body of a reply."""
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text}}
    return 200, {}, {"id": "1", "object": "chat.completion", "created": 0, "model": "judge", "choices": [choice]}


def error(status, text="It went wrong.", **headers):
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, {"error": {"message": text}}


def count_digits(request):
    return completion(f"I counted 100 times.\nScore: {sum(map(str.isdigit, request.response))}")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            request = Request(len(server.requests) + 1, time.monotonic(), self.headers["Authorization"], body)
            server.requests.append(request)
            server.running += 1
            server.most_at_once = max(server.most_at_once, server.running)
        reply = server.answer(request)
        with server.lock:
            server.running -= 1
        if reply is None:  # the connection is closed without a reply
            return
        status, headers, content = reply
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def judge_server(answer=count_digits):
    """Serve `answer(request)` during the block. The server's `flags` make a run use it."""
    with serving(_Handler) as server:
        server.answer = answer
        server.lock = threading.Lock()
        server.requests = []
        server.running = 0
        server.most_at_once = 0
        server.flags = {"judge_url": f"{server.url}/v1", "judge_model": "judge"}
        yield server
