"""The text of an exported module: a class for each layer, and one for the network."""

import ast
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchtfutil.base.modes import collector_paused
from torchtfutil.compat.codegen import identifiers
from torchtfutil.compat.codegen.sections import Outline, Section, substituted
from torchtfutil.compat.codegen.standalone import Standalone, Stored
from torchtfutil.compat.ir import fx_nodes
from torchtfutil.compat.kernels import math_kernels
from torchtfutil.compat.passes import simplifications

_FILE = '''\
"""{title} in plain PyTorch. `load()` returns it with its weights.

{about}
"""

{imports}from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


{classes}


def load(path=None, device="cpu"):
    network = {name}()
    network.load_state_dict(load_file(path or Path(__file__).with_suffix({suffix!r})))
    return network.to(device).eval()
'''
_DIGITS = "0123456789_"
WEIGHTS_SUFFIX = ".weights.safetensors"


@dataclass
class ModuleText:
    text: str
    class_name: str
    weights: dict[str, torch.Tensor]  # its state dict
    input_names: list[str]


@dataclass
class _Step:
    targets: list[str]
    expression: ast.expr
    comment: str = ""


@collector_paused()
def write(network: Standalone, kwargs: Mapping[str, Any]) -> ModuleText:
    return _Writer(network).source(kwargs)


class _Writer:
    def __init__(self, network: Standalone) -> None:
        self.network, self.outline = network, Outline(network)
        self.name = identifiers.class_name(network.name)
        self.weights: dict[str, torch.Tensor] = {}
        self.members = identifiers.Namespace()
        self.names: dict[str, str] = {}  # of the values in the network's own `forward`

    def source(self, kwargs: Mapping[str, Any]) -> ModuleText:
        outline, inputs, parameters = self.outline, dict[str, str](), identifiers.Namespace()
        for name, node in self.network.inputs:
            inputs[outline.speller.keys[node]] = parameters.take(identifiers.identifier(name))
        held, declarations = self._declare(outline.shared, "", "", self.members)
        self.names |= inputs | held
        layers = (each for each in outline.sections if each.owned)
        modules = {each: self.members.take(identifiers.identifier(each.scope)) for each in layers}
        steps = [step for each in outline.sections for step in self._steps(each, modules.get(each))]
        is_tuple = self.network.returns_tuple
        result = ast.Tuple(list(outline.results)) if is_tuple else outline.results[0]
        forward = self._forward(list(inputs), steps, result, self.names, is_layer=False)
        class_names, layer_classes = self._layer_classes(modules)
        declarations += [f"self.{name} = {class_names[each]}()" for each, name in modules.items()]

        main = _class(self.name, self.network.name, _body(declarations, forward))
        code = "\n\n\n".join([main, *layer_classes, *outline.speller.functions.definitions])
        text = _FILE.format(
            title=identifiers.prose(self.network.name),
            about=self._about(list(inputs.values()), kwargs),
            imports="".join(f"import {x}\n" for x in ("functools", "math") if f"{x}." in code),
            classes=code,
            name=self.name,
            suffix=WEIGHTS_SUFFIX,
        )
        return ModuleText(text, self.name, self.weights, list(inputs.values()))

    def _about(self, names: list[str], kwargs: Mapping[str, Any]) -> str:
        inputs = zip(names, self.network.inputs, strict=True)
        lines = [f"Takes {name} {_shape(node)}" for name, (_, node) in inputs]
        lines += [f"Gives {_shape(y)}" for y in self.network.outputs]
        lines += [f"Fixed {name}={value!r:.60}" for name, value in kwargs.items()]
        return "\n".join(map(identifiers.prose, lines))

    def _declare(
        self, keys: Sequence[str], scope: str, prefix: str, members: identifiers.Namespace
    ) -> tuple[dict[str, str], list[str]]:
        """The attribute for each of these weights, and the lines that create them."""
        names: dict[str, str] = {}
        lines = []
        for key in keys:
            held = self.outline.stored[key]
            name = identifiers.identifier(f"{held.layer}/{held.name}".removeprefix(f"{scope}/"))
            names[key] = name = members.take(name)
            self.weights[prefix + name] = held.value.clone(memory_format=torch.contiguous_format)
            lines.append(_declaration(name, held))
        return {key: f"self.{name}" for key, name in names.items()}, lines

    def _ends(self, section: Section) -> tuple[list[str], list[str]]:
        """What a layer takes, latest first, and what it gives."""
        outline, own = self.outline, {*section.statements, *section.owned}
        inner = Counter(outline.reads(section.statements.values()))
        taken = inner.keys() - own
        ordered = sorted(taken, key=outline.nodes.__getitem__, reverse=True)
        return ordered, [key for key in section.statements if outline.uses[key] > inner[key]]

    def _steps(self, section: Section, member: str | None) -> list[_Step]:
        if member is None:
            return [_Step([key], x, section.scope) for key, x in section.statements.items()]
        taken, given = self._ends(section)
        call = ast.parse(f"self.{member}({', '.join(taken)})", mode="eval").body
        return [_Step(given, call, _shape(self.outline.nodes[given[-1]]) if given else "")]

    def _layer_classes(self, modules: dict[Section, str]) -> tuple[dict[Section, str], list[str]]:
        """Layers with the same text share a class."""
        alike: dict[str, list[Section]] = {}
        for section, member in modules.items():
            alike.setdefault(self._layer_body(section, member), []).append(section)
        names: dict[Section, str] = {}
        texts, classes = [], identifiers.Namespace([self.name])
        for body, sections in alike.items():
            scopes = [each.scope for each in sections]
            title = scopes[0] if len(scopes) == 1 else scopes[0].rpartition("/")[2].rstrip(_DIGITS)
            name = classes.take(identifiers.class_name(title))
            names |= dict.fromkeys(sections, name)
            texts.append(_class(name, ", ".join(scopes), body))
        return names, texts

    def _layer_body(self, section: Section, member: str) -> str:
        taken, given = self._ends(section)
        members, parameters = identifiers.Namespace(), identifiers.Namespace()
        names, declarations = self._declare(section.owned, section.scope, f"{member}.", members)
        for key in taken:
            is_main = key == taken[0] and key not in self.outline.stored
            name = "x" if is_main else self.names[key].removeprefix("self.")
            names[key] = parameters.take(name)
        steps = [_Step([key], x) for key, x in section.statements.items()]
        result = ast.parse(", ".join(given) or "None", mode="eval").body
        return _body(declarations, self._forward(taken, steps, result, names, is_layer=True))

    def _forward(
        self,
        parameters: list[str],
        steps: list[_Step],
        result: ast.expr,
        names: dict[str, str],
        is_layer: bool,
    ) -> list[str]:
        """A name is used again once its value is dead, which also frees the tensor."""

        def text(expression: ast.expr) -> str:
            return ast.unparse(substituted(expression, lambda k: ast.Name(names.get(k, k))))

        if steps and isinstance(result, ast.Name) and steps[-1].targets == [result.id]:
            *steps, last = steps
            result = last.expression
        reads = [self.outline.reads([x]) for x in (*(step.expression for step in steps), result)]
        last_use = {key: index for index, keys in enumerate(reads) for key in keys}
        lines = [f"def forward({', '.join(['self', *(names[key] for key in parameters)])}):"]
        live, latest = identifiers.Namespace(names[key] for key in parameters), parameters
        own = {*parameters, *(key for step in steps for key in step.targets)}
        for index, step in enumerate(steps):
            value = text(step.expression)
            for key in own.intersection([*reads[index], *latest]):
                if last_use.get(key, index) == index:
                    live.release(names[key])
            latest = step.targets
            for key in step.targets:
                lasts = last_use.get(key, index) > index + 1
                if is_layer:
                    name = self._local_name(key, reads[index], names)
                else:
                    name = self._outer_name(key, lasts)
                names[key] = live.take(name)
            targets = f"{', '.join(names[key] for key in step.targets)} = " * bool(step.targets)
            comment = f"  # {identifiers.prose(step.comment)}" * bool(step.comment)
            lines.append(f"    {targets}{value}{comment}")
        returned = text(result)
        is_several = isinstance(result, ast.Tuple) and len(result.elts) > 1
        return [*lines, f"    return {returned[1:-1] if is_several else returned}"]

    def _outer_name(self, key: str, lasts: bool) -> str:
        """A value that is needed later than the next line is named after its layer."""
        if "dtype" not in self.outline.nodes[key].meta:
            return "size" if self.outline.nodes[key].target in (min, max) else "y"
        scope = self.outline.scopes[key]
        return identifiers.identifier(scope.rpartition("/")[2], "y") if lasts else "x"

    def _local_name(self, key: str, reads: list[str], names: dict[str, str]) -> str:
        outline, node = self.outline, self.outline.nodes[key]
        held = [names[each].removeprefix("self.") for each in reads if each in outline.stored]
        computed = [names[each] for each in reads if each not in outline.stored]
        if node.meta.get("stateful"):
            return "noise"
        if fx_nodes.dims(node) and None not in fx_nodes.dims(node):  # it comes from weights alone
            return [*held, *computed, "y"][0]
        while simplifications.only_reshapes(node):
            node = fx_nodes.arguments(node)[0]
        if node.target is math_kernels.rsqrt:
            return "scale"
        if "x" in computed:
            return "x"
        if held:  # `style_weight` gives `style`
            return identifiers.identifier(held[0].rpartition("_")[0], "y")
        return computed[0] if len(set(computed)) == 1 else "y"


def _shape(node: fx.Node) -> str:
    if not fx_nodes.has_rank(node):
        return ""
    sizes = enumerate(fx_nodes.dims(node))
    return f"[{', '.join(str(n) if n is not None else 'any' if i else 'N' for i, n in sizes)}]"


def _declaration(name: str, held: Stored) -> str:
    value = held.value
    sizes = ", ".join(map(str, value.shape)) or "()"
    empty = f"torch.empty({sizes}{f', dtype={value.dtype}' * (value.dtype != torch.float32)})"
    if held.trainable and value.is_floating_point():
        return f"self.{name} = nn.Parameter({empty})"
    return f'self.register_buffer("{name}", {empty})'


def _body(declarations: list[str], forward: list[str]) -> str:
    start = ["def __init__(self):", *(f"    {x}" for x in ["super().__init__()", *declarations])]
    return textwrap.indent("\n".join([*start, "", *forward]), "    ")


def _class(name: str, about: str, body: str) -> str:
    docstring = "\n    ".join(textwrap.wrap(identifiers.prose(about), 88, break_long_words=False))
    return f'class {name}(nn.Module):\n    """{docstring}"""\n\n{body}'
