"""Pickling a network of real TensorFlow as the legacy libraries did."""

import pickle
import sys
from types import ModuleType
from unittest import mock

from real_tensorflow import library, tf

Network, execute = library.Network, library.execute


def _state(network, version):
    values = tf.get_default_session().run(list(network.own_vars.values()))
    state = {
        "version": version,
        "name": network.name,
        "static_kwargs": dict(network.static_kwargs),
        "build_module_src": network.func.__globals__["_source"],
        "build_func_name": network.func.__name__,
        "variables": list(zip(network.own_vars, values)),
    }
    if version >= 3:
        state["components"] = dict(network.components)
    if version >= 5:
        for side in ("input", "output"):
            templates = getattr(network, f"{side}_templates")
            state[f"{side}_shapes"] = [each.shape.as_list() for each in templates]
            state[f"{side}_names"] = [each.op.name.split("/")[-1] for each in templates]
    return state


def dumps(networks, version):
    """A pickle of the given version, which names the class of the library that wrote those."""
    home = "tfutil" if version == 2 else "dnnlib.tflib.network"
    modules = {name: ModuleType(name) for name in ("dnnlib", "dnnlib.tflib", home)}
    modules[home].Network = Network
    disguise = {"__module__": home, "__getstate__": lambda network: _state(network, version)}
    with mock.patch.dict(sys.modules, modules):  # noqa: SIM117
        with mock.patch.multiple(Network, create=True, **disguise):
            return pickle.dumps(networks, protocol=4)
