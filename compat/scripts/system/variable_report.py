"""slim's `model_analyzer`, with which programs print their variables."""

from collections.abc import Iterable

from torchtfutil.compat.scripts.program_names import offer
from torchtfutil.compat.trace import Tensor

_analyzer = offer(
    "tensorflow.contrib.slim.model_analyzer tensorflow.contrib.slim.python.slim.model_analyzer"
)


@_analyzer
def tensor_description(var: Tensor) -> str:
    return f"({var.dtype.name} {'x'.join(map(str, var.shape))})"


@_analyzer
def analyze_vars(variables: Iterable[Tensor], print_info: bool = False) -> tuple[int, int]:
    """The number of values, and their bytes."""
    lines, values, total = ["-" * 9, "Variables: name (type shape) [size]", "-" * 9], 0, 0
    for each in variables:
        count = each.shape.num_elements() or 0
        size = count * each.dtype.size
        lines.append(f"{each.name} {tensor_description(each)} [{count}, bytes: {size}]")
        values, total = values + count, total + size
    if print_info:
        lines += [f"Total size of variables: {values}", f"Total bytes of variables: {total}"]
        print("\n".join(lines))
    return values, total
