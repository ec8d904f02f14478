"""What `inspect` shows of variables that belong to no running network."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from torchtfutil.base.errors import counted, printable
from torchtfutil.compat.formats.checkpoints import tensor_names
from torchtfutil.compat.formats.checkpoints.reader import CheckpointReader, TensorInfo

_WIDEST_NAME = 100  # a longer one overhangs, rather than padding every line


def described(tensors: Mapping[str, TensorInfo]) -> list[dict[str, Any]]:
    training = tensor_names.training_only(tensors)
    return [
        {"name": k, "shape": list(v.shape), "dtype": v.dtype_name, "training_only": k in training}
        for k, v in tensors.items()
    ]


def print_variables(variables: list[dict[str, Any]]) -> None:
    rows = [
        (printable(each["name"]), str(each["shape"]), each["dtype"], each["training_only"])
        for each in variables
    ]
    name_width = min(max((len(row[0]) for row in rows), default=0), _WIDEST_NAME)
    shape_width = max((len(row[1]) for row in rows), default=0)
    for name, shape, dtype, is_training in rows:
        note = "  training only" if is_training else ""
        print(f"  {name:{name_width}}  {shape:{shape_width}}  {dtype}{note}")


def print_checkpoint(reader: CheckpointReader) -> None:
    print(printable(f"{reader.path}: {reader.format}"))
    variables = described(reader.tensors)
    print_variables(variables)
    training = [reader.tensors[each["name"]] for each in variables if each["training_only"]]
    note = f" Only training needs {_amount(training)}." if training else ""
    print(f"{_amount(list(reader.tensors.values()))}.{note}")


def _amount(tensors: list[TensorInfo]) -> str:
    values, size = sum(each.size for each in tensors), sum(each.nbytes for each in tensors)
    noun = "value" if values == 1 else "values"
    return f"{counted(len(tensors), 'tensor')} ({values:,} {noun}, {decimal(size)})"
