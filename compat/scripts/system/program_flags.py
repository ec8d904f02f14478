"""`tf.flags` and `tf.app.run`: absl's, with the leniency of TensorFlow 1."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from absl import app, flags

from torchtfutil.compat.scripts.program_names import program

flags.disclaim_key_flags()  # so that --help lists a flag under the program's module
_OLD_KEYWORDS = {"flag_name": "name", "default_value": "default", "docstring": "help"}


class _SelfParsingFlags(flags.FlagValues):
    """absl's own flags, but the first read of one parses the command line."""

    def __init__(self) -> None:
        object.__setattr__(self, "__dict__", vars(flags.FLAGS))

    def __getattr__(self, name: str) -> Any:
        if name in self and not self.is_parsed():
            self(sys.argv)
        return super().__getattr__(name)


def _with_old_keywords(define: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(define)
    def call(*args: Any, **kwargs: Any) -> Any:
        return define(*args, **{_OLD_KEYWORDS.get(k, k): v for k, v in kwargs.items()})

    return call


program("flags.FLAGS")(_SelfParsingFlags())
for _name in set(flags.__all__) - {"FLAGS"}:
    _member = getattr(flags, _name)
    program(f"flags.{_name}")(_with_old_keywords(_member) if "DEFINE_" in _name else _member)


@program("app.run")
def run(main: Callable[[list[str]], Any] | None = None, argv: list[str] | None = None) -> None:
    """Flags that the program has not defined stay in the list that `main` gets."""
    parse = functools.partial(flags.FLAGS, known_only=True)
    app.run(main or sys.modules["__main__"].main, argv, flags_parser=parse)
