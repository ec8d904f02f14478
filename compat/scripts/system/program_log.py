"""`tf.logging`, and the switches for warnings of deprecation, of which we give none."""

import contextlib
import logging
import sys
from collections import Counter
from typing import Any

from torchtfutil.compat.scripts.program_names import offer, program

_LOGGER = logging.getLogger("tensorflow")
_calls: Counter[tuple[str, int]] = Counter()  # by the caller's file and line
_logging = offer("tensorflow.logging")


class _Console(logging.Handler):
    """It keeps quiet once the program or absl has given the root logger a handler."""

    def emit(self, record: logging.LogRecord) -> None:
        if not (_LOGGER.propagate and logging.root.handlers):
            print(self.format(record), file=sys.stderr)


_console = _Console()
_console.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
_LOGGER.addHandler(_console)

program("get_logger")(lambda: _LOGGER)
for _name, _member in {
    **{name: getattr(_LOGGER, name) for name in ("debug", "info", "warning", "error", "log")},
    "warn": _LOGGER.warning,
    "fatal": _LOGGER.critical,
    "vlog": _LOGGER.log,
    "set_verbosity": _LOGGER.setLevel,
    "get_verbosity": _LOGGER.getEffectiveLevel,
    "flush": lambda: sys.stderr.flush(),
}.items():
    program(f"logging.{_name}")(_member)


def _earlier_calls() -> int:
    caller = sys._getframe(2)
    _calls[place := (caller.f_code.co_filename, caller.f_lineno)] += 1
    return _calls[place] - 1


@_logging
def log_if(level: int, msg: str, condition: Any, *args: Any) -> None:
    if condition:
        _LOGGER.log(level, msg, *args)


@_logging
def log_every_n(level: int, msg: str, n: int, *args: Any) -> None:
    log_if(level, msg, _earlier_calls() % n == 0, *args)


@_logging
def log_first_n(level: int, msg: str, n: int, *args: Any) -> None:
    log_if(level, msg, _earlier_calls() < n, *args)


_DEPRECATION = "tensorflow.python.util.deprecation"
offer(_DEPRECATION, "_PRINT_DEPRECATION_WARNINGS")(True)
offer(_DEPRECATION, "silence")(contextlib.nullcontext)
for _name in ("module_wrapper", "deprecation_wrapper"):
    program(f"python.util.{_name}._PER_MODULE_WARNING_LIMIT")(1)


@offer(f"{_DEPRECATION} tensorflow.contrib.framework", "deprecated", "deprecated_args")
@offer(f"{_DEPRECATION} tensorflow.contrib.framework", "deprecated_arg_values")
def deprecated(*args: Any, **kwargs: Any) -> Any:
    return lambda function: function


@program("autograph.set_verbosity")
def set_autograph_verbosity(level: int, alsologtostdout: bool = False) -> None:
    """There is no AutoGraph to keep quiet."""
