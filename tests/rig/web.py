"""A web server on loopback that serves files with ranges, and misbehaves as it is told to."""

import contextlib
import gzip
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Page:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)  # a None removes one
    cuts: list = field(default_factory=list)  # for each request in turn, the offset at which the line drops
    ranges: str = "yes"  # or "no", or "blindly", which overlooks If-Range
    compress: bool = False
    pause: float = 0  # before each piece
    stalls: str = ""  # "before" its headers or "within" its body, until the server is closed
    then: "Page | None" = None  # what takes its place after one request


class Web(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.requests, self.sent = {}, [], 0
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add(self, path, body=b"", **behaviour):
        self.pages[path] = Page(body, **behaviour)
        return f"http://127.0.0.1:{self.server_port}{path}"

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        web = self.server
        web.requests.append(self.headers)
        page = web.pages.get(self.path, Page(status=404))
        if page.then:
            web.pages[self.path] = page.then
        if page.stalls == "before":
            web.closed.wait()
            return
        body = memoryview(gzip.compress(page.body) if page.compress else page.body)
        headers = {"ETag": f'"{zlib.crc32(body[:4096])}"', "Content-Encoding": "gzip" if page.compress else None}
        headers |= page.headers
        start = self._start(page, headers.get("ETag") or headers.get("Last-Modified"))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self.send_response(206 if start else page.status)
        for name, value in {"Content-Length": len(body) - start, **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        body, piece = body[start : page.cuts.pop(0) if page.cuts else None], 1 << (16 if page.pause else 22)
        with contextlib.suppress(ConnectionError):
            for offset in range(0, len(body), piece):
                time.sleep(page.pause)
                web.sent += len(body[offset : offset + piece])
                self.wfile.write(body[offset : offset + piece])
        if page.stalls == "within":
            web.closed.wait()

    def _start(self, page, version):
        is_same = self.headers.get("If-Range", version) == version or page.ranges == "blindly"
        if "Range" not in self.headers or page.ranges == "no" or page.status != 200 or not is_same:
            return 0
        return int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))

    def log_message(self, *arguments):
        pass
