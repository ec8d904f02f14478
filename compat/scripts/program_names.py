"""Declaring the names that only programs get."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchtfutil.compat.ops.registry import provide

#: Full dotted name to function, class or value. Stored source never sees this table.
PROGRAM_MEMBERS: dict[str, Any] = {}
#: Each gives the member or module for a name in `dnnlib` or `tfutil` that the table lacks, or None.
#: For a name in the table, it gives a function to use in the place of ours, or None.
FALLBACKS: list[Callable[[str], Any]] = []

#: As `provide` and `tf` in `ops.registry`. Where stored source has a version of a name that does
#: nothing, as of `tf.logging.info`, a program gets this one.
offer = partial(provide, table=PROGRAM_MEMBERS)
program = partial(offer, "tensorflow")
