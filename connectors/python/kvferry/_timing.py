"""Measures the time to first token, for the benchmarks."""

import time


class FirstTokenTimer:
    """A streamer for `generate`, which hands it the prompt and then each token, on the CPU."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._arrivals: list[float] = []

    def put(self, _tokens: object) -> None:
        self._arrivals.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def first_token_ms(self) -> float:
        return (self._arrivals[1] - self._start) * 1000
