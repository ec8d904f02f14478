"""Reading a checkpoint's tensors as TensorFlow does, with its error types."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from torchtfutil.base.errors import Error, listing, suggestion
from torchtfutil.compat.formats.checkpoints.bundle import BundleReader
from torchtfutil.compat.formats.checkpoints.reader_choice import open_reader
from torchtfutil.compat.formats.checkpoints.tensor_names import stored_objects
from torchtfutil.compat.ir import dtypes, shapes
from torchtfutil.compat.scripts.graph import tf_errors
from torchtfutil.compat.scripts.program_names import program
from torchtfutil.compat.scripts.system.file_system import local_path
from torchtfutil.compat.scripts.train.checkpoint_states import checkpoint_exists, latest_checkpoint
from torchtfutil.compat.trace import Variable


@contextmanager
def _as_data_loss() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise tf_errors.DataLossError.of(str(error)) from error


@program("train.NewCheckpointReader", "python.pywrap_tensorflow.NewCheckpointReader")
@program("pywrap_tensorflow.NewCheckpointReader")
class Reader:
    def __init__(self, filepattern: Any) -> None:
        self.path = path = local_path(filepattern)
        is_bundle = checkpoint_exists(path) and os.path.isfile(f"{path}.index")
        if not is_bundle and (os.path.isdir(path) or not checkpoint_exists(path)):
            raise tf_errors.NotFoundError.of(
                f"There is no checkpoint {path}. Give a prefix such as model.ckpt-100, which "
                "tf.train.latest_checkpoint(folder) finds."
            )
        with _as_data_loss():
            self._file = BundleReader(path) if is_bundle else open_reader(path)
        self.shapes = self._file.get_variable_to_shape_map()

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        return self._file.get_variable_to_shape_map()

    def has_tensor(self, tensor_str: Any) -> bool:
        return os.fsdecode(tensor_str) in self._file.tensors

    def get_tensor(self, tensor_str: Any) -> Any:
        if not self.has_tensor(name := os.fsdecode(tensor_str)):
            hint = suggestion(name, self._file)
            raise tf_errors.NotFoundError.of(f"Key {name} not found in {self.path}.{hint}")
        with _as_data_loss():
            return self._file[name][()]

    def get_variable_to_dtype_map(self) -> dict[str, dtypes.DType]:
        return {name: dtypes.as_dtype(x.dtype_name) for name, x in self._file.tensors.items()}

    def debug_string(self) -> bytes:
        spellings = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}
        lines = []
        for name, info in self._file.tensors.items():
            kind = spellings.get(info.dtype_name, info.dtype_name.upper())
            lines.append(f"{name} (DT_{kind}) [{','.join(map(str, info.shape))}]\n")
        return "".join(lines).encode()

    def values_for(self, variables: Mapping[str, Variable], reshape: bool) -> list[np.ndarray]:
        """`variables` are by their stored names. An object checkpoint knows those names too."""
        stored, keys = self._file.tensors, {name: name for name in self._file}
        if not keys.keys() >= variables.keys():
            with _as_data_loss():
                keys |= {x: key for each in stored_objects(self._file) for key, x in each.items()}
        if missing := [name for name in variables if name not in keys]:
            raise tf_errors.NotFoundError.of(
                f"Key {listing(missing)} not found in checkpoint {self.path}."
                f"{suggestion(missing[0], keys)} Nothing was restored."
            )
        wrong = [
            f"{name} is {info.dtype_name} {list(info.shape)}, not {x.dtype.name} {list(x.dims)}"
            for name, x in variables.items()
            if (info := stored[keys[name]]).dtype_name != x.dtype.name
            or (info.size != shapes.element_count(x.dims) if reshape else info.shape != x.dims)
        ]
        if wrong:
            raise tf_errors.InvalidArgumentError.of(
                f"The checkpoint {self.path} does not fit the graph: {listing(wrong, 4)}. Nothing "
                "was restored."
            )
        sizes: dict[str, Any] = {name: x.dims for name, x in variables.items()}
        with _as_data_loss():
            return [self._file[keys[name]].reshape(sizes[name]) for name in variables]


@program("train.load_checkpoint", "contrib.framework.load_checkpoint")
def load_checkpoint(ckpt_dir_or_file: Any) -> Reader:
    if not os.path.isdir(ckpt_dir_or_file):
        return Reader(ckpt_dir_or_file)
    if (path := latest_checkpoint(ckpt_dir_or_file)) is None:
        raise ValueError(f"No `checkpoint` file in {ckpt_dir_or_file} names a checkpoint there.")
    return Reader(path)


@program("train.load_variable", "contrib.framework.load_variable")
def load_variable(ckpt_dir_or_file: Any, name: str) -> Any:
    return load_checkpoint(ckpt_dir_or_file).get_tensor(name.removesuffix(":0"))


@program("train.list_variables", "contrib.framework.list_variables")
def list_variables(ckpt_dir_or_file: Any) -> list[tuple[str, list[int]]]:
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())


@program("python.tools.inspect_checkpoint.print_tensors_in_checkpoint_file")
def print_tensors_in_checkpoint_file(
    file_name: Any, tensor_name: str | None, all_tensors: bool, all_tensor_names: bool = False
) -> None:
    reader = Reader(file_name)
    if not (all_tensors or all_tensor_names or tensor_name):
        print(reader.debug_string().decode())
        return
    every = sorted(reader.get_variable_to_shape_map())
    for name in every if all_tensors or all_tensor_names else [tensor_name]:
        print("tensor_name: ", name)
        if all_tensors or not all_tensor_names:
            print(reader.get_tensor(name))
