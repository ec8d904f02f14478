"""What a fork has added to the making of a `Network`: parameters, fields, a choice of weights."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.scripts.library import fork_files

_OURS = ("name", "func", "func_name", "num_inputs")


def _method(name: str) -> ast.FunctionDef | None:
    file = fork_files.network_file()
    return file.methods("Network").get(name, [None])[0] if file else None


def by_name(method: str, usual: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    """Positional arguments under the names that the program's own library has for them."""
    node = _method(method)
    names = [each.arg for each in node.args.args[1:]] if node else usual
    if len(args) > len(names):
        raise TypeError(f"Network.{method} takes {list(names)} by position, and no more.")
    return dict(zip(names, args, strict=False))


def take_added(method: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Removes the arguments that are not for the build function. Gives them, with defaults."""
    node, file, found = _method(method), fork_files.network_file(), {}
    if node and file:
        names = [each.arg for each in (*node.args.args[1:], *node.args.kwonlyargs)]
        missing = [None] * (len(node.args.args) - 1 - len(node.args.defaults))
        defaults = [*missing, *node.args.defaults, *node.args.kw_defaults]
        for name, default in zip(names, defaults, strict=True):
            if name not in _OURS:
                usual = default and file.value_of(default)
                found[name] = kwargs.pop(name, usual)
    return found


def complete(network: Any, core: Any, method: str, arguments: dict[str, Any]) -> None:
    """Runs the lines of `method` that set fields of the fork's own, and its choice of trainables.

    `arguments` are the local names of that method. `core` is what `network` stands for.
    """
    if (file := fork_files.network_file()) is None:
        return
    usual = {"name": core.name, "static_kwargs": dict(core.static_kwargs)}
    fields, ran = set(), []
    for name in ("_init_fields", method):
        for line in getattr(_method(name), "body", ()):
            target = line.targets[0] if isinstance(line, ast.Assign) else None
            if not (isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name)):
                continue
            is_own = not (target.attr.startswith("_") or hasattr(type(core), target.attr))
            if is_own and target.attr not in ("name", "scope"):
                fields.add(target.attr)
                ran.append(line)
                file.run([line], {**usual, **arguments, target.value.id: network})
    used = {x.id for line in ran for x in ast.walk(line) if isinstance(x, ast.Name)}
    for name in arguments.keys() - used - {"self"}:
        if arguments[name]:
            supervisor.unsupported(f"the parameter {name}, which it added to Network.{method}")
    body = getattr(_method("_init_graph"), "body", ())
    choices = [x for x in body if "trainables" in _attributes(x, ast.Store)]
    if any(isinstance(x, ast.If) or fields & set(_attributes(x, ast.Load)) for x in choices):
        helpers = [each for each in body if isinstance(each, ast.FunctionDef)]
        file.run([*helpers, *choices], {"self": network})


def fitted(network: Any, method: str, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Some forks drop surplus inputs, or fill in missing ones, in the first lines of a call."""
    if len(inputs) == network.num_inputs:
        return inputs
    node, file = _method(method), fork_files.network_file()
    if not (file and node and node.args.vararg):
        return inputs
    name = node.args.vararg.arg
    lines = [x for x in node.body if isinstance(x, ast.If) and name in fork_files.bound_by(x)]
    return tuple(file.run(lines, {"self": network, name: inputs})[name])


def _attributes(node: ast.AST, use: type) -> Iterator[str]:
    found = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
    return (each.attr for each in found if isinstance(each.ctx, use))
