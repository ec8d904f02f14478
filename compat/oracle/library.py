"""Just enough of the legacy libraries to build and run a network in real TensorFlow.

The source runs as plain Python, with no guard.
"""

from __future__ import annotations

import builtins
import inspect
import sys
from collections.abc import Container
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from . import cuda_ops
from .overlay import Overlay, tf

_DROPPED_BY_NUMPY = {"int": int, "float": float, "product": np.prod}


class EasyDict(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _absolute_variable_scope(scope: str, **kwargs: Any) -> Any:
    rooted = tf.VariableScope(**{"reuse": False, **kwargs, "name": scope})
    return tf.variable_scope(rooted, auxiliary_name_scope=False)


def _tflib() -> SimpleNamespace:
    plugins = SimpleNamespace(**{k: v for k, v in vars(cuda_ops).items() if inspect.isfunction(v)})
    tflib = SimpleNamespace(
        Network=Network,
        is_tf_expression=lambda x: isinstance(x, (tf.Tensor, tf.Variable)),
        shape_to_list=lambda shape: [size.value for size in shape],
        flatten=lambda x: tf.reshape(x, [-1]),
        log2=lambda x: tf.log(x) / np.float32(np.log(2)),
        exp2=lambda x: tf.exp(x * np.float32(np.log(2))),
        lerp=lambda a, b, t: a + t * (b - a),
        lerp_clip=lambda a, b, t: a + tf.clip_by_value(t, 0.0, 1.0) * (b - a),
        absolute_name_scope=lambda scope: tf.name_scope(scope + "/"),
        absolute_variable_scope=_absolute_variable_scope,
        autosummary=SimpleNamespace(autosummary=lambda name, value, *args, **kwargs: value),
        ops=SimpleNamespace(upfirdn_2d=plugins, fused_bias_act=plugins),
    )
    tflib.tfutil = tflib.network = tflib
    return tflib


class _Absent:
    """What source imports and cannot have. Only using it is an error."""

    def __init__(self, name: str, denied: Container[str]) -> None:
        self._name, self._denied = name, denied

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or f"{self._name}.{name}" in self._denied:
            raise AttributeError(name)
        return _Absent(f"{self._name}.{name}", self._denied)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ImportError(f"{self._name} is not available")


class _Imports:
    def __init__(self, tensorflow: Any, siblings: dict[str, str], denied: Container[str]) -> None:
        self.denied = denied
        tflib = _tflib()
        dnnlib = SimpleNamespace(EasyDict=EasyDict, tflib=tflib)
        dnnlib.util = dnnlib
        self.siblings = {name.replace(".__init__", ""): text for name, text in siblings.items()}
        self.modules: dict[str, Any] = {
            "tensorflow": Overlay(tensorflow, compat=Overlay(tf.compat, v1=tensorflow)),
            "numpy": Overlay(np, **_DROPPED_BY_NUMPY),
            "dnnlib": dnnlib,
            "tfutil": tflib,
        }

    def run(self, source: str, name: str) -> ModuleType:
        module = self.modules[name] = ModuleType(name)
        replaced = {**vars(builtins), "__import__": self.answer}
        vars(module).update(__builtins__=replaced, _source=source)
        exec(compile(source.lstrip("\ufeff"), f"<{name or 'stored source'}>", "exec"), vars(module))
        return module

    def answer(
        self, name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0
    ) -> Any:
        if level:
            name = ".".join(filter(None, [*scope["__name__"].split(".")[:-level], name]))
        module = self._module(name)
        for each in names or ():
            if each != "*" and not hasattr(module, each):
                setattr(module, each, self._module(f"{name}.{each}"))
        return module if names else self._module(name.partition(".")[0])

    def _module(self, name: str) -> Any:
        parent, _, last = name.rpartition(".")
        if name in self.denied:
            raise ModuleNotFoundError(name)
        if name in self.modules or last in ("dnnlib", "tfutil"):
            return self.modules.get(name) or self.modules[last]
        if name in self.siblings:
            module = self.run(self.siblings[name], name)
            if parent:
                setattr(self._module(parent), last, module)
            return module
        if parent and hasattr(self._module(parent), last):
            found = getattr(self._module(parent), last)
            if not isinstance(found, _Absent):
                return found
        try:
            builtins.__import__(name)
        except (ImportError, ValueError):
            self.modules[name] = _Absent(name, self.denied)
            if parent == "tensorflow":  # such as tf.contrib, which is often imported and not used
                setattr(self.modules[parent], last, self.modules[name])
            return self.modules[name]
        return sys.modules[name]


def execute(
    source: str,
    tensorflow: Any = None,
    siblings: dict[str, str] | None = None,
    name: str = "",
    denied: Container[str] = (),
) -> dict[str, Any]:
    """The globals of a build module whose imports lead to real TensorFlow and to this file.

    `denied` are the names in absent modules whose tests got the answer no from torchtfutil.
    """
    return vars(_Imports(tensorflow or tf, siblings or {}, denied).run(source, name))


class Network:
    """`func_name` is a function from `execute`. Variables belong to the default session."""

    def __init__(self, name: str, func_name: Any, **static_kwargs: Any) -> None:
        if isinstance(func_name, str):  # of a function in the caller's module
            func_name = sys._getframe(1).f_globals[func_name.rpartition(".")[2]]
        count = static_kwargs.pop("num_inputs", None)
        self.build(name, func_name, static_kwargs, {}, count)

    def build(
        self, name: str, func: Any, static_kwargs: Any, components: Any, count: int | None
    ) -> None:
        self.name, self.func, self.static_kwargs = name, func, static_kwargs
        self.components = EasyDict(components)
        parameters = inspect.signature(self.func).parameters.values()
        self._takes = {"**" if p.kind == p.VAR_KEYWORD else p.name for p in parameters}
        names = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        names = names if count in (None, len(names)) else ["input"] * (count or 0)
        with tf.name_scope(None):
            self.scope = tf.get_default_graph().unique_name(name)
        with self._variable_scope(), tf.name_scope(self.scope + "/"), tf.control_dependencies(None):
            self.input_templates = [tf.placeholder(tf.float32, name=each) for each in names]
            outputs = self._call(self.input_templates, {"is_template_graph": True})
        self.output_templates = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
        self.input_shapes = [each.shape.as_list() for each in self.input_templates]
        self.output_shapes = [each.shape.as_list() for each in self.output_templates]
        self.input_shape, self.output_shape = self.input_shapes[0], self.output_shapes[0]
        created = tf.global_variables(self.scope + "/")
        self.own_vars = {var.op.name[len(self.scope) + 1 :]: var for var in created}
        self.vars = dict(self.own_vars)
        for part in self.components.values():
            self.vars.update((f"{part.name}/{key}", var) for key, var in part.vars.items())
        self.trainables = {key: var for key, var in self.vars.items() if var.trainable}
        self.find_var = self.vars.get

    def _variable_scope(self) -> Any:
        return _absolute_variable_scope(self.scope, reuse=tf.AUTO_REUSE)

    def _call(self, inputs: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {**self.static_kwargs, **kwargs, "components": self.components}
        for name in ("components", "is_template_graph"):
            if not self._takes & {name, "**"}:
                kwargs.pop(name, None)
        return self.func(*inputs, **kwargs)

    def get_output_for(self, *inputs: Any, return_as_list: bool = False, **kwargs: Any) -> Any:
        with self._variable_scope(), tf.name_scope(self.name):
            first = next(each for each in inputs if each is not None)
            copies = [
                tf.zeros([tf.shape(first)[0], *shape[1:]]) if each is None else tf.identity(each)
                for each, shape in zip(inputs, self.input_shapes)
            ]
            outputs = self._call(copies, kwargs)
        for each, copy in zip(inputs, copies):
            if isinstance(each, tf.Tensor):
                each.set_shape(copy.shape)
        if return_as_list:
            return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
        return outputs
