"""HTTP/1.1 for either end. A body with no Content-Length is sent in chunks."""

import asyncio

import httptools

from benchmarks.wire.stream import Connection, Fields, Handler, Stream


def _lines(fields: Fields) -> bytes:
    return b"".join([b"%s: %s\r\n" % field for field in fields.items() if field[0][0] != ord(":")])


class Http1(Connection):
    def __init__(self, handler: Handler | None = None) -> None:
        super().__init__(handler)
        self._parser = (httptools.HttpRequestParser if handler else httptools.HttpResponseParser)(
            self
        )
        self._opened = 0
        self._receiving = 0  # The number of the stream that incoming bytes belong to.
        self._fields: Fields = {}
        self._interim = False
        self._tunnel = False
        self._head_request: Stream | None = None
        self._chunking = False
        self._close_after = False
        self._last_served: asyncio.Task[None] | None = None

    def request(self, fields: Fields, *, end: bool = False) -> Stream:
        stream = self._open()
        if fields[b":method"] == b"HEAD":
            self._head_request = stream
        start = b"%(:method)s %(:path)s HTTP/1.1\r\nhost: %(:authority)s\r\n" % fields
        self._send_head(start, fields, chunked=not end)
        return stream

    def send_head(self, stream: Stream, fields: Fields, end: bool) -> None:
        status = fields[b":status"]
        self._close_after = fields.get(b"connection") == b"close"
        self._send_head(b"HTTP/1.1 %s -\r\n" % status, fields, chunked=not end and status >= b"200")
        if end:
            self.end(stream, None)

    def send(self, stream: Stream, data: bytes) -> None:
        self._write(b"%x\r\n%s\r\n" % (len(data), data) if self._chunking else data)

    def end(self, stream: Stream, trailers: Fields | None) -> None:
        if self._chunking:
            self._write(b"0\r\n%s\r\n" % _lines(trailers or {}))
        if self._close_after:
            self.transport.close()
        if self.handler and stream.ended:
            del self.streams[stream.number]

    def abort(self, stream: Stream) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        if self._tunnel:
            self.on_body(data)
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._tunnel = True
            if rest := data[upgrade.args[0] :]:
                self.on_body(rest)
        except httptools.HttpParserError as error:
            self.close(f"bad or unasked-for HTTP/1.1: {error}")

    def on_message_begin(self) -> None:
        self._fields = {}

    def on_url(self, url: bytes) -> None:
        self._fields[b":path"] = self._fields.get(b":path", b"") + url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields[name.lower()] = value

    def on_headers_complete(self) -> None:
        head, self._fields = self._fields, {}
        if isinstance(self._parser, httptools.HttpRequestParser):
            head[b":method"] = self._parser.get_method()
            stream = self._open()
            self._last_served = self._serve(stream, after=self._last_served)
        else:
            status = self._parser.get_status_code()
            head[b":status"] = b"%d" % status
            self._interim = status < 200
            self.reusable &= self._parser.should_keep_alive()
            stream = self.streams[self._receiving]
        stream.heads.append(head)
        stream.wake()
        if stream is self._head_request:
            # The parser cannot be told that no body follows, so it is replaced.
            self._finish()
            self._interim = True
            self._parser = httptools.HttpResponseParser(self)

    def on_body(self, data: bytes) -> None:
        stream = self.streams[self._receiving]
        stream.pieces.append(data)
        stream.wake()

    def on_message_complete(self) -> None:
        if not self._interim and not self._parser.should_upgrade():
            self._finish()

    def _open(self) -> Stream:
        stream = self.streams[self._opened] = Stream(self, self._opened)
        self._opened += 1
        return stream

    def _finish(self) -> None:
        stream = self.streams[self._receiving]
        if not self.handler:
            del self.streams[self._receiving]
        self._receiving += 1
        stream.trailers = self._fields
        stream.ended = True
        stream.wake()

    def _send_head(self, start: bytes, fields: Fields, *, chunked: bool) -> None:
        self._chunking = chunked and b"content-length" not in fields
        framing = b"transfer-encoding: chunked\r\n" if self._chunking else b""
        self._write(b"%s%s%s\r\n" % (start, _lines(fields), framing))
