"""Cleartext HTTP/2 with prior knowledge, for either end."""

import asyncio

import ngh2

from benchmarks.wire.stream import Connection, Fields, Handler, Stream

_BACKLOG = 1 << 18  # Unsent bytes above which drain() waits.


class Http2(Connection):
    def __init__(self, handler: Handler | None = None, window: int = 1 << 16) -> None:
        super().__init__(handler)
        self._h2 = ngh2.Connection(ngh2.Role.SERVER if handler else ngh2.Role.CLIENT)
        self._h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: window})
        self._h2.set_local_window_size(max(window, 1 << 20))
        self._flush_due = False

    def request(self, fields: Fields, *, end: bool = False) -> Stream:
        stream = self._open(self._h2.send_request(fields.items(), end_stream=end))
        self._flush_soon()
        return stream

    def send_head(self, stream: Stream, fields: Fields, end: bool) -> None:
        headers = [field for field in fields.items() if field[0] != b"connection"]
        if fields[b":status"] < b"200":
            self._h2.send_informational_response(stream.number, headers)
        else:
            self._h2.send_response(stream.number, headers, end_stream=end)
        self._flush_soon()

    def send(self, stream: Stream, data: bytes) -> None:
        self._h2.send_data(stream.number, data)
        self._flush_soon()

    def end(self, stream: Stream, trailers: Fields | None) -> None:
        if trailers:
            self._h2.send_trailers(stream.number, trailers.items())
        else:
            self._h2.end_stream(stream.number)
        self._flush_soon()

    def abort(self, stream: Stream) -> None:
        self._h2.reset_stream(stream.number)
        stream.break_off("we reset the stream")
        self._flush_soon()

    def backed_up(self, stream: Stream) -> bool:
        return self._write_paused or self._h2.queued_body_size(stream.number) > _BACKLOG

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._flush()

    def data_received(self, data: bytes) -> None:
        try:
            self._h2.receive_data(data)
        except ngh2.NGH2Error as error:
            self.close(f"bad HTTP/2: {error}")
            return
        self._dispatch()
        self._flush_soon()

    def _dispatch(self) -> None:
        for event in self._h2.events():
            if isinstance(event, ngh2.RequestReceived):
                self._serve(self._open(event.stream_id))
            elif isinstance(event, ngh2.GoAwayReceived):
                self.reusable = False
            elif isinstance(event, ngh2.ConnectionClosed):
                self.close(f"HTTP/2 connection ended with code {event.error_code}")
            if stream := self.streams.get(getattr(event, "stream_id", 0)):
                self._deliver(event, stream)

    def _deliver(self, event: ngh2.Event, stream: Stream) -> None:
        if isinstance(event, ngh2.DataReceived):
            if event.data:
                stream.pieces.append(event.data)
            stream.ended = event.end_stream
        elif isinstance(event, ngh2.RequestReceived | ngh2.ResponseReceived):
            stream.heads.append(dict(event.headers))
            stream.ended = event.end_stream
        elif isinstance(event, ngh2.InformationalResponseReceived):
            stream.heads.append(dict(event.headers))
        elif isinstance(event, ngh2.TrailersReceived):
            stream.trailers = dict(event.headers)
            stream.ended = True
        elif isinstance(event, ngh2.StreamClosed):
            del self.streams[stream.number]
            stream.break_off(f"stream closed with code {event.error_code}")
        stream.wake()

    def _open(self, number: int) -> Stream:
        stream = self.streams[number] = Stream(self, number)
        return stream

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self.transport.is_closing():
            return
        was_queued = self._h2.queued_body_size()
        self._write(self._h2.data_to_send())
        self._dispatch()
        if was_queued > _BACKLOG:
            self._wake_all()
