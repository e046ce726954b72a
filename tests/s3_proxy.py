"""An HTTP proxy on loopback that puts faults between a client and the tests' S3 server."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.s3 import HOST

THROTTLE = "throttle"  # answer 503 SlowDown
DROP = "drop"  # close the connection, and forward nothing
LOSE_ANSWER = "lose the answer"
CUT_ANSWER = "cut the answer short"
CORRUPT = "flip a bit of the request's body"
DENY = "deny"
NO_ROUTE = "answer 404, as an ingress does while the store restarts"

_ERRORS = {THROTTLE: (503, "SlowDown"), DENY: (403, "AccessDenied")}


@dataclass
class Request:
    method: str
    path: str  # with the query
    size: int = 0  # of the answer's body


class Proxy(ThreadingHTTPServer):
    """Set `fault` to a function that takes a Request, and returns one of the faults or None."""

    def __init__(self, endpoint):
        super().__init__((HOST, 0), _Handler)
        self.server = endpoint.removeprefix("http://")
        self.endpoint = f"http://{HOST}:{self.server_port}"
        self.reset()

    def reset(self):
        self.fault = lambda request: None
        self.requests = []

    def handle_error(self, request, client_address):
        pass  # a client that was killed


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, self.path))
        fault = self.server.fault(request)
        self.close_connection = fault in (DROP, LOSE_ANSWER, CUT_ANSWER)
        if fault == DROP:
            return
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", len(data))]
        elif fault == NO_ROUTE:
            status, data = 404, b"404 page not found\n"
            headers = [("Content-Length", len(data))]
        else:
            if fault == CORRUPT and body:
                body = body[:-1] + bytes([body[-1] ^ 1])
            status, headers, data = self._ask_server(body)
        if fault == LOSE_ANSWER:
            return
        request.size = len(data)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == CUT_ANSWER else data)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = forward

    def _ask_server(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.server)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            data = answer.read()
        headers = {name: v for name, v in answer.getheaders() if name != "Transfer-Encoding"}
        return answer.status, ({"Content-Length": len(data)} | headers).items(), data

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running(endpoint):
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
