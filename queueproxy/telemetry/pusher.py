"""Sends telemetry to a collector from a thread, so that a slow or dead one never costs traffic."""

import logging
import threading
from collections.abc import Callable
from importlib.util import find_spec

log = logging.getLogger(__name__)

_SHORTEST_SECONDS = 0.05


def has_sdk(protocol: str) -> bool:
    """Whether the `otlp` extra is installed, without the cost of importing it."""
    exporter = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}"
    needed = ["opentelemetry.sdk", *([] if protocol == "stdout" else [exporter])]
    try:
        return all(find_spec(name) for name in needed)
    except ImportError:
        return False


class Pusher:
    """`connect` makes the function that pushes. It is first called when `has_news` says yes, so
    the SDK is not imported before a request has been answered.
    """

    def __init__(
        self,
        seconds: float,
        has_news: Callable[[], bool],
        connect: Callable[[], Callable[[], None]],
    ) -> None:
        self._seconds = min(max(seconds, _SHORTEST_SECONDS), threading.TIMEOUT_MAX)
        self._has_news = has_news
        self._connect = connect
        self._due = threading.Event()
        self._finishing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        self._due.set()

    def finish(self) -> None:
        """Push once more, and end."""
        self._finishing = True
        self._due.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        push, is_last = None, False
        while not is_last:
            self._due.wait(self._seconds)
            self._due.clear()
            is_last = self._finishing
            try:
                if self._has_news():
                    push = push or self._connect()
                    push()
            except Exception as error:  # The next round may go better.
                log.warning("cannot export telemetry: %r", error)
