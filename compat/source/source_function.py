"""A build function in source text, and the way that the legacy libraries call one."""

import ast
import functools
import inspect
import numbers
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.base.keywords import optional_parameters, uses_of
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.guard import keyword_reads
from torchtfutil.compat.guard.importer import Importer
from torchtfutil.compat.guard.source_module import SourceModule
from torchtfutil.compat.guard.stand_ins import Inert
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.trace import Tensor
from torchtfutil.network.stored_state import field

VERSIONS = (2, 3, 4, 5)
CURRENT_VERSION = 4
STORED = "stored source"  # the label of a module that comes from a file of networks
_MAX_INPUTS = 1000


@pickled_by_name
class SourceFunction:
    """`version` is that of the pickled state. Networks of version 2 had no components.

    `num_inputs` comes from the libraries that count inputs instead of naming them, for the sake of
    functions of `*inputs`.
    """

    def __init__(self, module: SourceModule, name: str, version: int) -> None:
        self.module, self.name, self.version = module, name, version
        self.trusted = module.importer.trusted
        self._function = self._find()
        self._parameters = inspect.signature(self._function).parameters
        self.is_variadic = any(p.kind == p.VAR_POSITIONAL for p in self._parameters.values())
        self.input_names = [
            p.name
            for p in self._parameters.values()
            if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty
        ]
        self.num_inputs: int | None = None

    def count_inputs(self, count: Any) -> None:
        if not isinstance(count, numbers.Integral) or not 0 < int(count) <= _MAX_INPUTS:
            raise Error(
                f"num_inputs of {self.name} must be a whole number from 1 to {_MAX_INPUTS}."
            )
        self.num_inputs = int(count)
        self.input_names = [f"input_{index}" for index in range(self.num_inputs)]

    def take_input_count(self, static_kwargs: dict[str, Any]) -> None:
        """Take `num_inputs` out of a constructor's arguments, unless the source has such a name."""
        if "num_inputs" in static_kwargs:
            nodes = ast.walk(ast.parse(self.module.text.removeprefix("\ufeff")))
            used = (n.arg if isinstance(n, ast.arg) else getattr(n, "value", "") for n in nodes)
            if "num_inputs" not in used:
                self.count_inputs(static_kwargs.pop("num_inputs"))

    def require_inputs(self) -> None:
        if not self.input_names:
            remedy = "A build function's inputs are its positional parameters without defaults."
            if self.is_variadic:
                remedy = (
                    "Say how many it takes with num_inputs=, or for a file, by adding 'num_inputs' "
                    "to its state in network_import_handlers."
                )
            raise Error(f"{self.name} ({self.module.label}) names no inputs. {remedy}")

    @classmethod
    def from_text(
        cls, text: str, name: str, version: int, module_name: str, label: str, importer: Importer
    ) -> "SourceFunction":
        try:
            with supervisor.supervised(name, importer.trusted):
                return cls(importer.run_main(text, module_name, label), name, version)
        finally:
            importer.guesses.warn_of_new()

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], trust: bool = False, folder: Path | None = None
    ) -> "SourceFunction":
        version = state.get("version")
        if not isinstance(version, int) or version not in VERSIONS:
            raise Error(
                f"A stored network has version {version!r:.40}, and only versions 2 to 5 are "
                "known. A function in network_import_handlers can translate its state."
            )
        siblings = field(state, "sibling_sources", dict, optional=True)
        if not all(isinstance(each, str) for pair in siblings.items() for each in pair):
            raise Error("A stored network is damaged: its sibling modules are not text.")
        function = cls.from_text(
            field(state, "build_module_src", str),
            field(state, "build_func_name", str),
            version,
            field(state, "build_module_name", str, optional=True),
            STORED,
            Importer(siblings, folder, trust),
        )
        listed = state.get("input_shapes") if function.is_variadic else None
        if state.get("num_inputs") is not None:
            function.count_inputs(state["num_inputs"])
        elif isinstance(listed, list) and len(listed) > len(function.input_names):
            function.count_inputs(len(listed))
        return function

    def state(self) -> dict[str, Any]:
        state = {
            "version": self.version,
            "build_module_src": self.module.text,
            "build_func_name": self.name,
        }
        if self.num_inputs is not None:
            state["num_inputs"] = self.num_inputs
        if self.module.name:
            state["build_module_name"] = self.module.name
        if siblings := self.module.importer.siblings:
            state["sibling_sources"] = dict(siblings)
        return state

    def __call__(
        self, inputs: Sequence[Tensor], kwargs: dict[str, Any], components: Any, is_template: bool
    ) -> Any:
        takes_any = any(p.kind == p.VAR_KEYWORD for p in self._parameters.values())
        if "components" in self._parameters or (takes_any and self.version > 2):
            kwargs["components"] = components
        takes_flag = takes_any or "is_template_graph" in self._parameters
        if takes_flag and (is_template or self.version > 2):
            kwargs["is_template_graph"] = is_template
        try:
            with keyword_reads.watching(self._function, kwargs):
                return self._function(*inputs, **kwargs)
        finally:
            self.module.importer.guesses.warn_of_new()

    @property
    def keywords(self) -> list[str]:
        return optional_parameters(self._function)

    def reads(self, name: str) -> bool | None:
        """`None` if only a trace can tell."""
        return uses_of(self._function).reads(name)

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every word in the text, its comments included."""
        texts = [self.module.text, *self.module.importer.siblings.values()]
        return frozenset(word for text in texts for word in re.findall(r"\w+", text))

    def _find(self) -> Any:
        first, *rest = self.name.split(".")
        if first not in self.module.globals or not first.isidentifier():
            hint = suggestion(first, self.module.public_names())
            raise Error(f"There is no function {self.name!r} in {self.module.label}.{hint}")
        found = functools.reduce(self.module.attribute, rest, self.module.member(first))
        if isinstance(found, Inert):
            found.use()
        if not (callable(found) if self.trusted else isinstance(found, _FUNCTIONS)):
            raise Error(f"{self.name} in {self.module.label} is not a function.")
        return found

    def __deepcopy__(self, memo: Any) -> "SourceFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFunction.from_state, (self.state(), self.trusted)


_FUNCTIONS = (FunctionType, functools.partial)
