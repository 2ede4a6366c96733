"""Where compiled code reports its timings. While nobody listens, it takes none."""

from collections.abc import Callable

# Each is called with a category, a name, and the start and end by `time.perf_counter_ns`.
LISTENERS: list[Callable[[str, str, int, int], None]] = []


def report(category: str, name: str, start: int, end: int) -> None:
    for listener in tuple(LISTENERS):
        listener(category, name, start, end)
