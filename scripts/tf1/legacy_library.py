"""Just enough of the legacy libraries to build, run and pickle a network in real TensorFlow."""

import builtins
import inspect
import pickle
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import legacy_ops
from real_tensorflow import tf


class EasyDict(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


def execute(source):
    """The globals of a build module whose imports lead to real TensorFlow and to this file."""
    tflib = SimpleNamespace(
        Network=Network,
        is_tf_expression=lambda x: isinstance(x, (tf.Tensor, tf.Variable)),
        lerp=lambda a, b, t: a + t * (b - a),
        lerp_clip=lambda a, b, t: a + tf.clip_by_value(t, 0.0, 1.0) * (b - a),
    )
    packages = {"tensorflow": tf, "dnnlib": SimpleNamespace(EasyDict=EasyDict, tflib=tflib)}

    def redirect(name, *args):
        if name.startswith("dnnlib.tflib.ops."):
            return legacy_ops
        if name.startswith("tensorflow.python"):
            return builtins.__import__(name, *args)
        return packages.get(name.split(".")[0]) or builtins.__import__(name, *args)

    namespace = {"__builtins__": {**vars(builtins), "__import__": redirect}, "_source": source}
    exec(source, namespace)
    return namespace


class Network:
    """`func_name` is a function from `execute`. Variables belong to the default session."""

    def __init__(self, name, func_name, **static_kwargs):
        self.name, self.func, self.static_kwargs = name, func_name, static_kwargs
        self.components = EasyDict()
        parameters = inspect.signature(self.func).parameters.values()
        names = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        with tf.name_scope(None):
            self.scope = tf.get_default_graph().unique_name(name)
        with self._variable_scope(), tf.name_scope(self.scope + "/"), tf.control_dependencies(None):
            self.input_templates = [tf.placeholder(tf.float32, name=each) for each in names]
            outputs = self._call(self.input_templates, {"is_template_graph": True})
        self.output_templates = list(outputs) if isinstance(outputs, tuple) else [outputs]
        self.input_shapes = [each.shape.as_list() for each in self.input_templates]
        self.input_shape = self.input_shapes[0]
        created = tf.global_variables(self.scope + "/")
        self.own_vars = {var.op.name[len(self.scope) + 1 :]: var for var in created}
        self.vars = dict(self.own_vars)
        for part in self.components.values():
            self.vars.update((f"{part.name}/{key}", var) for key, var in part.vars.items())
        self.trainables = {key: var for key, var in self.vars.items() if var.trainable}
        self.find_var = self.vars.get

    def _variable_scope(self):
        scope = tf.VariableScope(reuse=tf.AUTO_REUSE, name=self.scope)
        return tf.variable_scope(scope, auxiliary_name_scope=False)

    def _call(self, inputs, kwargs):
        return self.func(*inputs, components=self.components, **{**self.static_kwargs, **kwargs})

    def get_output_for(self, *inputs, **kwargs):
        with self._variable_scope(), tf.name_scope(self.name):
            copies = [tf.identity(each) for each in inputs]
            outputs = self._call(copies, kwargs)
        for each, copy in zip(inputs, copies):
            if isinstance(each, tf.Tensor):
                each.set_shape(copy.shape)
        return outputs

    def state(self, version):
        values = tf.get_default_session().run(list(self.own_vars.values()))
        state = {
            "version": version,
            "name": self.name,
            "static_kwargs": dict(self.static_kwargs),
            "build_module_src": self.func.__globals__["_source"],
            "build_func_name": self.func.__name__,
            "variables": list(zip(self.own_vars, values)),
        }
        if version >= 3:
            state["components"] = dict(self.components)
        if version >= 5:
            for side in ("input", "output"):
                templates = getattr(self, f"{side}_templates")
                state[f"{side}_shapes"] = [each.shape.as_list() for each in templates]
                state[f"{side}_names"] = [each.op.name.split("/")[-1] for each in templates]
        return state


def dumps(networks, version):
    """A pickle of the given version, which names the class of the library that wrote those."""
    home = "tfutil" if version == 2 else "dnnlib.tflib.network"
    modules = {name: ModuleType(name) for name in ("dnnlib", "dnnlib.tflib", home)}
    modules[home].Network = Network
    disguise = {"__module__": home, "__getstate__": lambda network: network.state(version)}
    with mock.patch.dict(sys.modules, modules):  # noqa: SIM117
        with mock.patch.multiple(Network, create=True, **disguise):
            return pickle.dumps(networks, protocol=4)
