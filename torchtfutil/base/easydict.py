"""A dict whose keys can be used as attributes."""

from typing import Any


class EasyDict(dict[str, Any]):
    """`d.key` is `d["key"]`."""

    __slots__ = ()
    __module__ = "torchtfutil"  # so that pickles hold its public name

    def __getattr__(self, name: str) -> Any:
        # Keys must not pose as protocols: NumPy would read memory through `__array_interface__`.
        if name.startswith("__") or name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self:
            raise AttributeError(name)
        del self[name]
