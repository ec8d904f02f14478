"""The values of `--set` and `--expose`."""

import ast
from typing import Any

from torchtfutil.base.errors import Error, suggestion
from torchtfutil.network.network import Network


def parse_settings(texts: list[str] | None, option: str = "--set") -> dict[str, Any]:
    """Values are Python literals. Text needs quotes, or a misspelt `false` would count as true."""
    settings = {}
    for text in texts or ():
        name, _, value = map(str.strip, text.partition("="))
        if name in settings:
            raise Error(f"{option} gives {name} twice. Give it once.")
        try:
            settings[name] = ast.literal_eval(value.title() if value.isalpha() else value)
        except (ValueError, SyntaxError, TypeError) as error:
            raise Error(
                f"{option} cannot take {text!r}. Write NAME=VALUE, with a number, true, false, "
                """none, a list or quoted text as the value: psi=0.7 or "mode='fast'"."""
            ) from error
    return settings


def split_settings(net: Network, settings: dict[str, Any]) -> tuple[dict[int, Any], dict[str, Any]]:
    """The settings that name inputs, by position, and those that are keyword arguments."""
    inputs, kwargs = {}, {}
    for name, value in settings.items():
        if name.removesuffix(":0") in net.input_names:
            inputs[net.input_names.index(name.removesuffix(":0"))] = value
        else:
            kwargs[name] = value
    if unread := net._body.unread_arguments(kwargs):
        raise Error(
            f"{net.name} has no input or argument {unread[0]!r} that this call would read. Its "
            f"inputs are {', '.join(net.input_names) or 'none'}."
            f"{suggestion(unread[0], set(net._body.known_arguments()) - {unread[0]})}"
        )
    return inputs, kwargs
