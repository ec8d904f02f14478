"""Steps that a GPU takes or skips by itself, and of which the host hears later."""

from collections.abc import Callable

import torch

from torchtfutil.base.transfers import Download, arrived

#: Whether a gradient was not finite. On a GPU it is a float32 0 or 1, which takes a wait to read.
Overflow = bool | torch.Tensor


class StepOutcome:
    """True if the step was taken, and false if it was skipped. Asking may wait for the GPU."""

    def __init__(self, stepped: bool | None) -> None:
        self._stepped = stepped

    def __bool__(self) -> bool:
        return bool(self._stepped)


class QueuedStep(StepOutcome):
    """`shifts` are what it adds to the log2 of the loss scale if it is taken, and if not."""

    def __init__(
        self, queue: "QueuedSteps", overflow: torch.Tensor, shifts: tuple[float, float]
    ) -> None:
        super().__init__(None)
        self.overflow, self.shifts, self.download = overflow, shifts, Download([overflow])
        #: For each tensor that it updates, the factors of Adam's two powers.
        self.betas: dict[torch.Tensor, tuple[float, float]] = {}
        self._queue = queue
        self._chosen: dict[tuple[float, float], torch.Tensor] = {}

    def __bool__(self) -> bool:
        if self._stepped is None:
            self._queue.settle()
        return super().__bool__()

    def earlier(self) -> "QueuedStep | None":
        """Until it has joined the queue: the step before it, if that is still unsettled."""
        return self._queue.unsettled()

    def choose(self, if_taken: float, if_skipped: float) -> float | torch.Tensor:
        """The one that applies, without a wait. The same numbers give the same tensor."""
        if if_taken == if_skipped:
            return if_taken
        if (if_taken, if_skipped) not in self._chosen:
            value = torch.full_like(self.overflow, if_taken)
            self._chosen[if_taken, if_skipped] = value.masked_fill_(self.overflow != 0, if_skipped)
        return self._chosen[if_taken, if_skipped]


class QueuedSteps:
    """One optimizer's. Its loss scale and Adam's powers leave these steps out until `settle`."""

    def __init__(self) -> None:
        self._steps: list[tuple[QueuedStep, Callable[[bool], None]]] = []
        self._reports: list[tuple[Download, Callable[..., None]]] = []

    def add(self, step: QueuedStep, finish: Callable[[bool], None]) -> None:
        """`finish` brings the host's state up to date, when it is known if the step was taken."""
        self._steps.append((step, finish))

    def when_there(self, values: list[torch.Tensor], report: Callable[..., None]) -> None:
        """For values that are not worth a wait of their own. A later `settle` reports them."""
        self._reports.append((Download(values), report))

    def unsettled(self) -> QueuedStep | None:
        """The step that the next one depends on. A GPU chooses between two cases, not more."""
        if len(self._steps) > 1:
            self.settle()
        return self._steps[0][0] if self._steps else None

    def settle(self, is_last: bool = False) -> None:
        """Wait for the steps' outcomes. With `is_last`, also for the values of `when_there`."""
        while self._steps:
            (overflow,), *_ = arrived([step.download for step, _ in self._steps])
            step, finish = self._steps.pop(0)
            step._stepped = not overflow
            finish(step._stepped)
        while self._reports and (is_last or self._reports[0][0].needs_no_wait):
            download, report = self._reports.pop(0)
            report(download.wait())
