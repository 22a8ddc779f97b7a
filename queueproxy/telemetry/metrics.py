"""Our own metrics. Requests are counted in plain numbers, which a scrape turns into text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from queueproxy.admission import Admission
from queueproxy.relay.exchange import Exchange

if TYPE_CHECKING:
    from queueproxy.telemetry.exposition import Scrape

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
KNATIVE_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # Not cumulative. The last has no upper bound.
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def add(self, other: "Histogram") -> None:
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


class RequestMetrics:
    """An observer of one Admission."""

    def __init__(self) -> None:
        self.statuses: defaultdict[int, int] = defaultdict(int)
        self.errors: defaultdict[str, int] = defaultdict(int)
        self.duration = Histogram()
        self.wait = Histogram()
        self.cold_start = Histogram()

    def arrived(self, exchange: Exchange) -> None:
        pass

    def finished(self, exchange: Exchange, now: float) -> None:
        self.statuses[exchange.status] += 1
        self.duration.observe(now - exchange.arrived)
        if exchange.waited:
            self.wait.observe(exchange.waited)
        if exchange.error is not None:
            self.errors[exchange.error.kind] += 1

    def report(
        self, scrape: "Scrape", program: str, admission: Admission, labels: Mapping[str, str]
    ) -> None:
        for status, count in sorted(self.statuses.items()):
            by_code = {**labels, "code": str(status)}
            scrape.counter(f"{program}_requests", "Finished requests.", by_code, count)
        for kind, count in sorted(self.errors.items()):
            by_kind = {**labels, "error": kind}
            scrape.counter(f"{program}_errors", "Requests that we failed.", by_kind, count)
        for name, help, value in (
            ("queue_depth", "Requests waiting for a replica or a slot.", admission.waiting),
            ("requests_in_flight", "Requests that hold a slot.", admission.in_flight),
        ):
            scrape.gauge(f"{program}_{name}", help, labels, value)
        for name, help, histogram in (
            ("request_duration", "From a request's arrival to its end.", self.duration),
            ("queue_wait", "The wait of each request that had to wait.", self.wait),
            ("cold_start", "The time that an app took to be ready.", self.cold_start),
        ):
            scrape.histogram(f"{program}_{name}_seconds", help, labels, histogram)
