"""A discriminator for a generator that comes without one."""

import ast
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import resources
from typing import Any

from torchtfutil.base.errors import Error, listing
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.compat.source.source_function import CURRENT_VERSION, SourceFunction
from torchtfutil.gan.player_calls import CriticCall, GeneratorCall
from torchtfutil.gan.recipes import unread_unremarked
from torchtfutil.network.network import Network


def fresh_critic(
    generator: GeneratorCall, classes: int, given: Mapping[str, Any]
) -> tuple[Network, str]:
    """The last function of G's source that works as its discriminator, or else ours.

    Also says which it is.
    """
    G = generator.net
    is_growing = "lod" in G.vars and float(G.get_var("lod")) > 0
    for function in reversed(list(_own_functions(G))):
        # Most of them are no networks at all, and whatever they say of that is beside the point.
        with suppress(Error), warnings.catch_warnings(action="ignore"):
            D = _from_own_source(function, generator, classes, {})
            call = CriticCall(D, generator)
            if (
                D.trainables
                and call.uses_label >= (classes > 0)
                and ("lod" in D.vars) >= is_growing
            ):
                break
    else:
        return _stock(generator, classes, given), "torchtfutil's residual discriminator"
    D = _from_own_source(function, generator, classes, given) if given else D
    return D, f"{function.name} of the generator's own source"


def by_name(name: str, generator: GeneratorCall, classes: int, given: Mapping[str, Any]) -> Network:
    """From a function of G's own source."""
    functions = {each.name: each for each in _own_functions(generator.net)}
    if name not in functions:
        raise Error(
            f"--discriminator {name} is no dotted name, nor among the networks in the source of "
            f"{generator.net.name} ({listing(functions, 20) or 'it has no others'})."
        )
    return _from_own_source(functions[name], generator, classes, given)


def _own_functions(G: Network) -> Iterator[SourceFunction]:
    """The functions of G's source that could be networks, and that the source never calls.

    They run under the guard even if G is trusted, since nobody has asked for them.
    """
    if not isinstance(G._builder, SourceBuilder):
        return
    own = G._builder.function
    try:
        module = SourceFunction.from_state(own.state()).module if own.trusted else own.module
    except Error:
        return
    tree = ast.parse(module.text.removeprefix("\ufeff"))
    called = {getattr(x.func, "id", None) for x in ast.walk(tree) if isinstance(x, ast.Call)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in (*called, own.name):
            with suppress(Error):
                function = SourceFunction(module, node.name, own.version)
                if len(function.input_names) in (1, 2):
                    yield function


def _from_own_source(
    function: SourceFunction, generator: GeneratorCall, classes: int, given: Mapping[str, Any]
) -> Network:
    """It gets the generator's value for each argument that it names."""
    channels, *size = generator.image_shape
    facts = {"num_channels": channels, "resolution": max(size), **generator.net.static_kwargs}
    facts["label_size"] = classes
    kwargs = {name: value for name, value in facts.items() if name in function.keywords}
    with unread_unremarked():
        return Network("D", function, **{**kwargs, **given})


def _stock(generator: GeneratorCall, classes: int, given: Mapping[str, Any]) -> Network:
    """With about as many weights as the generator, so that neither overwhelms the other."""
    channels, height, width = generator.image_shape
    weights = sum(each.numel() for each in generator.net.trainables.values())
    levels = max(math.log2(max(height, width) / 4), 0)
    widest = 2 ** round(math.log2(math.sqrt(max(weights, 1) / (19 * levels + 25))))
    kwargs = {"num_channels": channels, "height": height, "width": width, "label_size": classes}
    kwargs["fmap_max"] = min(max(widest, 16), 512)
    text = resources.files(__package__).joinpath("stock_critic.txt").read_text("utf-8")
    state = {"version": CURRENT_VERSION, "build_module_src": text}
    function = SourceFunction.from_state({**state, "build_func_name": "discriminator"})
    with unread_unremarked():
        return Network("D", function, **{**kwargs, **given})
