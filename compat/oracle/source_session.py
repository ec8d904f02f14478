"""A network of stored source in real TensorFlow. The source runs with no guard."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchtfutil.base.arrays import to_numpy
from torchtfutil.compat.oracle import library
from torchtfutil.compat.oracle.overlay import Overlay, tf
from torchtfutil.compat.source.source_builder import SourceBuilder
from torchtfutil.network.network import Network


def _get_variable(name: str, shape: Any = None, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow 1 took `True` for a size of 1."""
    if isinstance(shape, list | tuple):
        shape = [int(size) if isinstance(size, bool) else size for size in shape]
    return tf.get_variable(name, shape, *args, **kwargs)


class SourceSession:
    def __init__(self, net: Network) -> None:
        self._layers = {layer.name: layer.output.name for layer in net.list_layers()}
        self._feeds: dict[Any, Any] | None = None  # set once the templates are built
        self._draws: dict[str, list[np.ndarray]] = defaultdict(list)
        normal, uniform = self._ours(tf.random_normal, "normal"), self._ours(tf.random_uniform)
        random = Overlay(tf.random, normal=normal, uniform=uniform)
        replaced = {"random_normal": normal, "random_uniform": uniform, "random": random}
        self._tf = Overlay(tf, cond=self._cond, get_variable=_get_variable, **replaced)
        self.session = tf.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            self.twin = self._build(net)
            self.session.run(tf.local_variables_initializer())
            for name, value in net.vars.items():
                self.twin.vars[name].load(to_numpy(value), self.session)

    def _build(self, net: Network) -> library.Network:
        state, twin = net._builder.state(), library.Network.__new__(library.Network)
        siblings, name = state.get("sibling_sources"), state.get("build_module_name", "")
        assert isinstance(net._builder, SourceBuilder)
        denied = net._builder.function.module.importer.guesses.names
        members = library.execute(state["build_module_src"], self._tf, siblings, name, denied)
        first, *rest = state["build_func_name"].split(".")
        found = functools.reduce(getattr, rest, members[first])
        parts = {key: self._build(part) for key, part in net.components.items()}
        twin.build(net.name, found, dict(net.static_kwargs), parts, net.num_inputs)
        return twin

    def _cond(self, pred: Any, true_fn: Any = None, false_fn: Any = None, **options: Any) -> Any:
        """Decided at once, since TensorFlow cannot fetch a layer from within a branch."""
        if self._feeds is None:
            return tf.cond(pred, true_fn, false_fn, **options)
        branches = options.get("fn2", false_fn), options.get("fn1", true_fn)
        return branches[bool(self.session.run(tf.convert_to_tensor(pred), self._feeds))]()

    def _ours(self, draw: Callable[..., Any], kind: str = "uniform") -> Callable[..., Any]:
        """A random function that gives the numbers that we drew in the same scope."""

        def replay(shape: Any, *args: Any, **kwargs: Any) -> Any:
            y = draw(shape, *args, **kwargs)
            scope = tf.get_default_graph().get_name_scope().partition("/")[2]
            waiting = self._draws[f"{scope}/{kind}".lstrip("/")]
            if self._feeds is not None and waiting:
                raw = y  # before it is scaled and shifted
                while not raw.op.type.startswith("Random"):
                    raw = raw.op.inputs[0]
                self._feeds[raw] = waiting.pop(0)
            return y

        return replay

    def run(
        self, inputs: Sequence[Any], kwargs: Mapping[str, Any], steps: Mapping[str, np.ndarray]
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """The outputs, and the ends of the layers among our `steps`."""
        for path, value in steps.items():
            self._draws[re.sub(r"_\d+$", "", path)].append(value)
        with self.session.graph.as_default() as graph:
            holders = [tf.placeholder(x.dtype, x.shape) for x in inputs]
            self._feeds, start = dict(zip(holders, inputs, strict=True)), graph.version
            outputs = self.twin.get_output_for(*holders, return_as_list=True, **kwargs)
            made = [op for op in graph.get_operations()[start:] if op.outputs]
        layers = {}
        for layer, path in self._layers.items():
            inside = (op for op in made[::-1] if op.name.partition("/")[2].startswith(f"{layer}/"))
            for y in (op.outputs[0] for op in inside if path in steps and op.inputs):
                if y.shape.is_compatible_with(steps[path].shape) and graph.is_fetchable(y):
                    layers[path] = y
                    break
        return self.session.run((outputs, layers), self._feeds)
