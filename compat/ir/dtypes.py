"""TensorFlow's data types."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from torchtfutil.base.arrays import DTYPE_NAMES, STRING, dtype_name
from torchtfutil.base.pickled_names import pickled_by_name
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ir.exposed import Exposed, names

#: The DataType enumeration of tensorflow/core/framework/types.proto, which counts from 1.
TYPE_NAMES = (
    *("float32", "float64", "int32", "uint8", "int16", "int8", "object", "complex64", "int64"),
    *("bool", "qint8", "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16"),
    *("complex128", "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "int4"),
    *("uint4", "int2", "uint2", "float4_e2m1fn"),
)
_NAMES_BY_ENUM = dict(enumerate(TYPE_NAMES, 1))
_OTHER_SPELLINGS = {"half": "float16", "float": "float32", "double": "float64"}


@pickled_by_name
class DType(Exposed):
    """Each type has one object, which `as_dtype` returns."""

    EXPOSED = names(
        "name base_dtype as_numpy_dtype is_floating is_integer is_bool is_complex is_unsigned "
        "size min max real_dtype is_compatible_with"
    )

    def __init__(self, name: str, tag: torch.dtype | None = None) -> None:
        """A type that torch lacks has a `tag`: a torch type that nothing computes with."""
        self.name = name
        self.torch: torch.dtype = tag or getattr(torch, name)
        self.as_numpy_dtype: Any = object if tag else np.dtype(name).type
        self.base_dtype = self
        self.is_floating, self.is_complex = self.torch.is_floating_point, self.torch.is_complex
        self.is_bool, self.is_unsigned = name == "bool", name.startswith("uint")
        self.is_integer = "int" in name
        self.size = np.dtype(self.as_numpy_dtype).itemsize

    @property
    def real_dtype(self) -> "DType":
        return as_dtype(self.torch.to_real())

    @property
    def as_datatype_enum(self) -> int:
        return TYPE_NAMES.index("object" if self is string else self.name) + 1

    @property
    def min(self) -> Any:
        return (ml_dtypes.iinfo if self.is_integer else ml_dtypes.finfo)(self.name).min

    @property
    def max(self) -> Any:
        return (ml_dtypes.iinfo if self.is_integer else ml_dtypes.finfo)(self.name).max

    def is_compatible_with(self, other: Any) -> bool:
        return self == other

    def __eq__(self, other: object) -> bool:
        try:
            return self is as_dtype(other)
        except TypeError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


BY_NAME = {name: DType(name) for name in DTYPE_NAMES}
float16, float32, float64 = BY_NAME["float16"], BY_NAME["float32"], BY_NAME["float64"]
int32, int64, bool_ = BY_NAME["int32"], BY_NAME["int64"], BY_NAME["bool"]
complex64, complex128 = BY_NAME["complex64"], BY_NAME["complex128"]
#: Its values are `kernels.string_values.Strings`.
string = DType("string", STRING)
_STRING_NAMES = ("string", "object", "bytes", "str")
#: True while a graph file is read or traced.
in_graph_file = ContextVar("in_graph_file", default=False)


def has_strings() -> bool:
    """Programs and graph files have them. Stored source does not."""
    return supervisor.current().for_program or in_graph_file.get()


def as_dtype(type_value: Any) -> DType:
    if isinstance(type_value, DType):
        return type_value
    name = None
    if isinstance(type_value, str):
        name = type_value.removesuffix("_ref")
        name = _OTHER_SPELLINGS.get(name, name)
    elif isinstance(type_value, torch.dtype):
        name = dtype_name(type_value)
    elif isinstance(type_value, int):
        name = _NAMES_BY_ENUM.get(type_value % 100)  # references are numbered from 101
    elif type_value is float:
        name = "float32"
    elif isinstance(type_value, np.dtype | type):
        name = np.dtype(type_value).name
    if name and name.rstrip("0123456789") in _STRING_NAMES and has_strings():
        return string
    if name not in BY_NAME:
        raise TypeError(f"{type_value!r} is not a supported TensorFlow data type")
    return BY_NAME[name]


@dataclass(frozen=True)
class Conversion:
    """From the types that a network declares to those that it computes in."""

    target: DType | None
    #: float64 is the network's own type. Otherwise the source has asked for it, and it stays.
    includes_float64: bool

    def __call__(self, declared: DType) -> DType:
        if declared.is_complex and self.target in (float32, float64):
            return complex128 if self(declared.real_dtype) is float64 else complex64
        stays = declared is float64 and not self.includes_float64
        return self.target if self.target and declared.is_floating and not stays else declared

    def of_torch(self, declared: torch.dtype) -> torch.dtype:
        is_number = declared.is_floating_point or declared.is_complex
        return self(as_dtype(declared)).torch if self.target and is_number else declared
