"""Reads what went into the relay and what came out, with parsers that are not the relay's."""

import h11
from hpack import Decoder
from hyperframe.frame import ContinuationFrame, Frame, HeadersFrame

PREFACE_BYTES = 24

# h11 refuses these in a target, where we pass them on. They never frame anything.
_TO_ASCII = bytes(range(128)) + b"x" * 128


def http1_requests(data):
    """Each request's head and body (None if unfinished), and whether all bytes made sense."""
    requests, data = [], bytes(data).translate(_TO_ASCII)
    while data := data.lstrip(b"\r\n"):
        parser, body = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 24), b""
        parser.receive_data(data)
        try:
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    return requests, True
                if isinstance(event, h11.Request):
                    requests.append([event, None])
                else:
                    body += event.data
        except h11.RemoteProtocolError:
            return requests, False
        requests[-1][1], data = body, parser.trailing_data[0]
    return requests, True


def _frames(data):
    position = PREFACE_BYTES
    while position + 9 <= len(data):
        end = position + 9 + int.from_bytes(data[position : position + 3])
        if end <= len(data):
            yield bytes(data[position:end])
        position = end


def count_http2_streams(data):
    return len({frame[5:9] for frame in _frames(data) if frame[3] == HeadersFrame.type})


def http2_heads(data):
    """Of well-formed frames, trailers left out."""
    decoder, block = Decoder(max_header_list_size=1 << 24), b""
    for raw in _frames(data):
        frame, _ = Frame.parse_frame_header(memoryview(raw[:9]))
        frame.parse_body(memoryview(raw[9:]))
        if isinstance(frame, HeadersFrame | ContinuationFrame):
            block += frame.data
            if "END_HEADERS" in frame.flags:
                fields, block = dict(decoder.decode(block, raw=True)), b""
                if b":method" in fields:
                    yield fields
