"""Write the list of what TensorFlow 1.15 has. Run it with TensorFlow 1.15, under Python 3.7."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

import tensorflow as tf

LIST = Path(__file__).parents[2] / "compat" / "scripts" / "tensorflow_names.txt"
# Programs probe these for what came and went between versions. Other packages are taken to have
# any name.
CONTRIB = "data framework image layers rnn slim training"
FOLDERS = "python.framework python.layers python.ops python.training python.util"
UNLISTED = {"compat.v1", "compat.v2", "contrib", "estimator", "keras", "lite", "python", "raw_ops"}


def members(module):
    return {name for name in dir(module) if not name.startswith("_")}


def files(package):
    module = importlib.import_module(f"tensorflow.{package}".rstrip("."))
    return {each.name for each in pkgutil.iter_modules(module.__path__) if each.name[0] != "_"}


def public_packages(module, path=""):
    yield path, members(module)
    for name in members(module):
        inner, member = f"{path}.{name}".lstrip("."), getattr(module, name)
        is_package = isinstance(member, ModuleType) and "._api." in member.__name__
        if is_package and inner not in UNLISTED:
            yield from public_packages(member, inner)


def main():
    assert tf.__version__.startswith("1.15.")
    found = dict(public_packages(tf))
    found[""] |= files("") | {"examples"}
    found["contrib"] = members(tf.contrib) | files("contrib")
    for name in CONTRIB.split():
        found[f"contrib.{name}"] = members(getattr(tf.contrib, name)) | files(f"contrib.{name}")
    for name in FOLDERS.split():
        found[name] = files(name)
    lines = [" ".join([f"tensorflow.{k}".rstrip("."), *sorted(found[k])]) for k in sorted(found)]
    LIST.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
