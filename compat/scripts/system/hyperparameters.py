"""`tf.contrib.training.HParams`: named settings that keep the type of their first value."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.scripts.program_names import program

_ASSIGNMENT = re.compile(r"([a-zA-Z][\w.]*)\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))(?:,\s*|$)")
_TRUTHS = {"true": True, "True": True, "false": False, "False": False}
# The first row that a setting's type belongs to says what its new values may be.
_ACCEPTED = (str | bytes, numbers.Integral, numbers.Number, object)


@program("contrib.training.HParams", "contrib.training.python.training.hparam.HParams")
class HParams:
    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def is not None or model_structure is not None:
            supervisor.unsupported("HParams with hparam_def or model_structure")
        self._kinds: dict[str, tuple[type, bool]] = {}  # the type, and whether it is a list of it
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        is_list = isinstance(value, list | tuple)
        if getattr(self, name, None) is not None:
            raise ValueError(f"The name of the hyperparameter {name} is taken.")
        if is_list and not value:
            raise ValueError(f"The hyperparameter {name} cannot start as an empty list.")
        self._kinds[name] = type(value[0] if is_list else value), is_list
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        setattr(self, name, self._fitted(name, value))

    def del_hparam(self, name: str) -> None:
        if self._kinds.pop(name, None):
            delattr(self, name)

    def _fitted(self, name: str, value: Any) -> Any:
        kind, is_list = self._kinds[name]
        if is_list != isinstance(value, list):
            raise ValueError(f"The hyperparameter {name} takes {'a' if is_list else 'no'} list.")
        return [_cast(name, kind, x) for x in value] if is_list else _cast(name, kind, value)

    def parse(self, values: str) -> "HParams":
        """From text such as `rate=0.1,sizes=[8,16],name=a`."""
        found: dict[str, Any] = {}
        while values:
            match = _ASSIGNMENT.match(values)
            if not match or match[1] not in self._kinds or match[1] in found:
                raise ValueError(
                    f"{values!r} does not start by setting a new, known hyperparameter."
                )
            name, several, one = match.groups()
            texts = [one] if several is None else several.replace(",", " ").split()
            parsed = [_parsed(name, self._kinds[name][0], text) for text in texts]
            found[name], values = parsed[0] if several is None else parsed, values[match.end() :]
        return self.override_from_dict(found)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> "HParams":
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    set_from_map = override_from_dict

    def parse_json(self, values_json: str) -> "HParams":
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._kinds}

    def get(self, key: str, default: Any = None) -> Any:
        if key in self and default is not None:
            self._fitted(key, default)
        return self.values().get(key, default)

    def __contains__(self, key: str) -> bool:
        return key in self._kinds

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"


def _cast(name: str, kind: type, value: Any) -> Any:
    if kind in (type(value), type(None)):
        return value
    accepted: Any = next(each for each in _ACCEPTED if issubclass(kind, each))
    if not isinstance(value, accepted) or (kind is bool) != isinstance(value, bool):
        raise ValueError(f"The hyperparameter {name} takes a {kind.__name__}, not {value!r}.")
    return kind(value)


def _parsed(name: str, kind: type, text: str) -> Any:
    try:
        if kind is bool:
            return _TRUTHS[text] if text in _TRUTHS else bool(int(text))
        return kind(text)
    except ValueError:
        raise ValueError(
            f"The hyperparameter {name} takes a {kind.__name__}, not {text!r}."
        ) from None
