"""Write docs/api.md from the public modules' `__all__`, signatures and docstrings."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
MODULES = ("", ".checkpoints", ".layers", ".towers", ".backend", ".video", ".compat")
INTRODUCTION = """\
# API reference

These names are the public interface; all else in the package is internal. The
[manual](../README.md#manual) explains them by topic. `python scripts/list_api.py` writes this page.
"""


class _Shown:
    """A default whose own `repr` would hold an address."""

    def __init__(self, value: Any) -> None:
        is_plain = " at 0x" not in repr(value)
        self.text = repr(value) if is_plain else getattr(value, "__name__", "...")

    def __repr__(self) -> str:
        return self.text


def _parameters(function: Any) -> str:
    if inspect.isclass(function) and not inspect.isfunction(function.__init__):
        return ""
    empty, shown = inspect.Parameter.empty, []
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and not each.name.startswith("_"):
            default = empty if each.default is empty else _Shown(each.default)
            shown.append(each.replace(annotation=empty, default=default))
    return str(inspect.Signature(shown))


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torchtfutil")


def _comment_on(name: str) -> str:
    """A constant has no docstring, so the `#:` comment above it describes it."""
    pattern = re.compile(rf"((?:^#: .*\n)+){name}\b", re.M)
    files = [*ROOT.glob("torchtfutil/**/*.py")]
    found = next(filter(None, (pattern.search(each.read_text("utf-8")) for each in files)), None)
    return found[1].replace("#: ", "") if found else ""


def _entry(name: str, value: Any, indent: str = "") -> str:
    has_call = inspect.isroutine(value) or inspect.isclass(value)
    has_docstring = has_call or isinstance(value, property)
    about = (
        inspect.getdoc(value)
        if has_docstring
        else _comment_on(name) or (_is_ours(value) and inspect.getdoc(value))
    )
    title = f"{indent}- `{name}{_parameters(value) if has_call else ''}`"
    summary = " ".join((about or "").partition("\n\n")[0].split())
    if not summary or summary.startswith(f"{name}("):  # a dataclass's stand-in for a docstring
        return title
    return f"{title}:\n{textwrap.indent(textwrap.fill(summary, 96), indent + '  ')}"


def _members(kind: type, described: Container[int]) -> Iterator[tuple[str, Any]]:
    unlisted = [base for base in kind.__mro__[1:] if _is_ours(base) and id(base) not in described]
    bases = [vars(base) for base in (kind, *unlisted)]
    for name in sorted({name for base in bases for name in base if not name.startswith("_")}):
        value = inspect.getattr_static(kind, name)
        if isinstance(value, property) or inspect.isfunction(value):
            yield name, value


def page() -> str:
    sections, described = [INTRODUCTION], {}
    for suffix in MODULES:
        module = importlib.import_module(f"torchtfutil{suffix}")
        lines = [f"## {module.__name__}\n"]
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if callable(value) and id(value) in described:
                lines.append(f"- `{name}`: the same as `{described[id(value)]}`")
                continue
            described[id(value)] = f"{module.__name__}.{name}"
            lines.append(_entry(name, value))
            if inspect.isclass(value):
                lines += [_entry(*member, indent="  ") for member in _members(value, described)]
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
