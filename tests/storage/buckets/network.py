"""The way between the package and the server, which records each request and can fail."""

import contextlib
import dataclasses
import http.client
import http.server
import threading
import urllib.parse

from tests.storage.buckets import server

PORT = 9001
# What happens to a request, in place of an answer from the server.
REFUSED, SILENT, ANSWER_LOST = "refused", "silent", "answer lost"


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict
    size: int


class Network(http.server.ThreadingHTTPServer):
    """`fault(request)` returns None, one of the three fates, or the status and the body of another answer."""

    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", PORT), _Forward)
        self.mended = threading.Event()
        self.reset()

    def reset(self):
        self.requests = []
        self.mend()

    def fail(self, fate):
        self.fault = lambda request: fate

    def mend(self):
        self.fault = lambda request: None
        self.mended.set()
        self.mended = threading.Event()

    def handle_error(self, *_):
        """A client that was killed, or has given up, is no error here."""


class _Forward(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, urllib.parse.unquote(self.path), dict(headers), len(body))
        self.server.requests.append(request)
        mended, fate = self.server.mended, self.server.fault(request)
        if fate == SILENT:
            mended.wait()
        if fate in (None, ANSWER_LOST):
            answer = self._ask_the_server(body, headers)
        elif isinstance(fate, tuple):
            answer = fate[0], {"content-length": len(fate[1])}, fate[1]
        if fate in (REFUSED, SILENT, ANSWER_LOST):
            self.close_connection = True
            return
        self.send_response_only(answer[0])
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else answer[2])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def _ask_the_server(self, body, headers):
        # Google's XML API is S3's, but for its token, and for generations in place of ETags in a condition.
        if is_google := headers.get("authorization", "").startswith("Bearer"):
            del headers["authorization"]
            if generation := headers.pop("x-goog-if-generation-match", None):
                headers |= {"if-none-match": "*"} if generation == "0" else {"if-match": generation}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.PORT)) as connection:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            content, answered = (
                response.read(),
                {name.lower(): value for name, value in response.getheaders()},
            )
        if answered.pop("transfer-encoding", None):
            answered["content-length"] = len(content)
        if is_google and "etag" in answered:
            answered["x-goog-generation"] = answered["etag"]
        return response.status, answered, content

    def log_message(self, *_):
        pass
