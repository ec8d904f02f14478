"""Where the host waits for a GPU, counted alike on CUDA and on the simulated GPUs."""

import traceback
import warnings
from contextlib import contextmanager
from unittest import mock

import simulated_device
import torch


@contextmanager
def listed(gpu):
    """Gives a list of (reason, place), which grows during the block."""
    if gpu.type == "cuda":
        with _on_cuda() as found:
            yield found
    else:
        with simulated_device.logged() as log:
            yield log.waits


@contextmanager
def _on_cuda():
    """torch warns of the waits that copies and reads imply, but not of those for an event.

    Small work ends before anyone waits for it. So that the count does not depend on timing, an
    event is pending until the host has waited for it or for something later.
    """
    found, pending, Event = [], [], torch.cuda.Event

    def record(event, stream=None, real=Event.record):
        pending.append(event)
        real(event, stream)

    def query(event, real=Event.query):
        return event not in pending and real(event)

    def synchronize(event, real=Event.synchronize):
        callers = traceback.extract_stack(limit=4)[:-1]
        found.append(("event", " > ".join(f"{x.filename}:{x.lineno}" for x in callers)))
        if event in pending:
            del pending[: pending.index(event) + 1]
        real(event)

    def show(message, category, filename, lineno, *_):
        if "called a synchronizing" in str(message):
            found.append(("copy or read", f"{filename}:{lineno}"))
            pending.clear()

    events = mock.patch.multiple(Event, record=record, query=query, synchronize=synchronize)
    with events, warnings.catch_warnings():
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
