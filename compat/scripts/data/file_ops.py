"""Operations that read, write and list files."""

from pathlib import Path
from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.base.files import atomic_write
from torchtfutil.compat.graphs.string_ops import one_string
from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.kernels.string_values import Strings, strings
from torchtfutil.compat.scripts.data.string_names import program_op
from torchtfutil.compat.scripts.graph.host_calls import host_operation, host_tensors
from torchtfutil.compat.scripts.system import file_system
from torchtfutil.compat.scripts.system.file_system import as_tf_errors, local_path
from torchtfutil.compat.trace import Operation, Tensor, convert

_file_op = program_op("tensorflow tensorflow.io")


@_file_op
def read_file(filename: Any, name: str | None = None) -> Tensor:
    @as_tf_errors()
    def read(state: Any, path: Strings) -> tuple[Strings]:
        return (strings(Path(local_path(path.item())).read_bytes()),)

    results = [((), dtypes.string)]
    return host_tensors("ReadFile", read, one_string(filename), results=results, name=name)[0]


@_file_op
def write_file(filename: Any, contents: Any, name: str | None = None) -> Operation:
    @as_tf_errors()
    def write(state: Any, path: Strings, data: Strings) -> None:
        try:
            with atomic_write(local_path(path.item())) as temporary:
                temporary.write_bytes(data.item())
        except Error as error:
            raise error.__cause__ or error from None

    return host_operation("WriteFile", write, one_string(filename), one_string(contents), name=name)


@_file_op
def matching_files(pattern: Any, name: str | None = None) -> Tensor:
    def find(state: Any, patterns: Strings) -> tuple[Strings]:
        return (strings(sorted(file_system.matching_files(patterns.array.flat))),)

    x, results = convert(pattern, dtypes.string), [((None,), dtypes.string)]
    return host_tensors("MatchingFiles", find, x, results=results, name=name)[0]
