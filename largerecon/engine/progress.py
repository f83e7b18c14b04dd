"""Progress of long stages: a bar in a terminal or a notebook, and plain lines in a log file."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0  # a stage that ends sooner prints nothing
LINE_SECONDS = 30.0


@contextmanager
def show_progress(name: str, total: int, done: int = 0, show: bool = True) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each task. LARGERECON_PROGRESS=0 turns all progress off."""
    if not show or os.environ.get("LARGERECON_PROGRESS") == "0":
        yield lambda: None
    elif sys.stderr.isatty() or "ipykernel" in sys.modules:
        from tqdm import tqdm

        with tqdm(desc=name, total=total, initial=done, delay=QUIET_SECONDS, unit="task") as bar:
            yield bar.update
    else:
        yield _LogLines(name, total, done).update


class _LogLines:
    def __init__(self, name: str, total: int, done: int) -> None:
        self.name, self.total, self.first, self.done = name, total, done, done
        self.start = time.monotonic()
        self.next_report = QUIET_SECONDS

    def update(self) -> None:
        self.done += 1
        elapsed = time.monotonic() - self.start
        if elapsed >= (QUIET_SECONDS if self.done == self.total else self.next_report):
            self.next_report = elapsed + LINE_SECONDS
            remaining = elapsed * (self.total - self.done) / (self.done - self.first)
            line = f"{self.name}: {self.done}/{self.total} in {elapsed:.0f} s, about {remaining:.0f} s left"
            print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)
