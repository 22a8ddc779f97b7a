"""The two sides of an exchange, in the vocabulary that every protocol speaks.

A message is a head, any number of pieces of data, and an end with optional trailers. Nothing is
written before `flush`, so whatever came in one read leaves in one write.
"""

from typing import Protocol

from queueproxy.relay.errors import ProxyError
from queueproxy.relay.message import Headers, Response


class Side(Protocol):
    def send_data(self, data: bytes) -> None: ...

    def send_end(self, trailers: Headers | None) -> None: ...

    def flush(self) -> None: ...

    def pause(self) -> None:
        """Stop taking data from the peer. Safe to repeat, as is `resume`."""

    def resume(self) -> None: ...

    def release(self) -> None:
        """The exchange is over. Keep the connection only if both messages were complete."""


class Caller(Side, Protocol):
    read_ahead: int  # The most that it takes in of a request while paused.

    def send_interim(self, response: Response) -> None: ...

    def send_head(self, response: Response) -> None: ...

    def abort(self, error: ProxyError) -> None:
        """Break off a response that has begun, so that it looks cut short."""

    def has_left(self) -> bool:
        """Look closely: a request that has waited is about to be sent."""


class Nobody:
    """Stands in for a caller who has gone."""

    read_ahead = 0

    def has_left(self) -> bool:
        return False

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    send_interim = send_head = send_data = send_end = abort = _ignore
    flush = pause = resume = release = _ignore


NOBODY: Caller = Nobody()
