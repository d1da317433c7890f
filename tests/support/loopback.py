"""Running an HTTP server on loopback during a test."""

import contextlib
import threading
from http.server import ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # a judge gets many requests at once


@contextlib.contextmanager
def serving(handler):
    """Answer requests with the handler class during the block. The server's `url` is its address."""
    with _Server(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
