"""Delaying signals until a step has ended, when a snapshot can be written."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Besides SIGTERM and SIGINT: what a lost terminal or a job scheduler ends a process with.
_OTHER_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def noting_signals(can_interrupt: bool = True) -> Iterator[list[str]]:
    """A stop signal only adds a reason to the yielded list. A second Ctrl-C may interrupt."""
    reasons: list[str] = []
    is_main = threading.current_thread() is threading.main_thread()
    others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
    # A signal that is ignored already, as under nohup, stays so.
    others = [each for each in others if signal.getsignal(each) == signal.SIG_DFL]
    numbers = [signal.SIGTERM, signal.SIGINT, *others] if is_main else []
    earlier = {each: signal.getsignal(each) for each in numbers}
    first_at = time.monotonic()

    def note(number: int, frame: Any) -> None:
        nonlocal first_at
        # Under torchrun one key press arrives twice: from the terminal and from the launcher.
        is_second = reasons and time.monotonic() > first_at + 1
        if can_interrupt and is_second and number == signal.SIGINT:
            raise KeyboardInterrupt
        first_at = time.monotonic()
        reasons.append(f"Stopped by {signal.Signals(number).name}.")

    for number in earlier:
        signal.signal(number, note)
    try:
        yield reasons
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
