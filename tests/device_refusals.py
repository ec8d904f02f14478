"""What CUDA and MPS refuse, and a CPU does not. `simulated_device` asks before each kernel.

The sources are torch's native_functions.yaml, and the types that its own tests list for each op.
Ops are named by patterns.
"""

import functools
import re
from contextlib import contextmanager
from importlib.resources import files

import torch

_FOR_FLOATS = (
    "b?mm|mv|v?dot|addb?mm|addmv|baddbmm|convolution(_backward)?|avg_pool.d(_backward)?"
    "|max_pool.d_with_indices(_backward)?|_?upsample_bi(linear|cubic)2d(_aa)?"
)
_LACKING_TYPES = {"igammac?|angle|histc": torch.float16, "scatter_reduce_?": torch.bool}
_LACKING_ON_MPS = {"scatter_reduce_?|index_reduce_?": torch.int64}
_TAKE_NUMBERS = "(masked_|index_)?fill_|_?index_put_(impl_)?|floor_divide"  # as pointwise ones do
_NUMBER_LAST = "addcmul_?|lerp_?"
_NO_NUMBERS = "addcdiv_?|clamp_?"
_INDEXING = "index|_?index_put_(impl_)?"
_ASSERTING = "_?index.*|gather|scatter.*|take|put_|nll_loss.*|multinomial|poisson|_assert_async"
_BAD_VALUES = "out of (DATA )?(bounds|range)|invalid (multinomial|Poisson)|probability|nonzero"


class DeviceAssertion(BaseException):
    """No `except` helps against it: every later call of the process fails."""


@functools.cache
def _without_kernel(kind):
    """The ops that have a kernel for the CPU, and in no overload one for this kind of GPU."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    keys = {}
    for entry in table.read_text(encoding="utf-8").split("\n- func: ")[1:]:
        lines = re.findall(r"^    ([\w, ]+):", entry, re.MULTILINE)
        lines += ["CUDA"] * ("ufunc_inner_loop" in entry)
        keys.setdefault(re.match(r"\w+", entry)[0], set()).update(", ".join(lines).split(", "))
    lacking = (name for name, found in keys.items() if "CPU" in found and kind not in found)
    return {name for name in lacking if not any("Composite" in key for key in keys[name])}


def is_indexing(name):
    return re.fullmatch(_INDEXING, name)


def require_kernel(name, tensors, is_mps):
    """Like MPS, it refuses what either kind does."""
    if name in _without_kernel("CUDA") or (is_mps and name in _without_kernel("MPS")):
        raise NotImplementedError(f"The operator 'aten::{name}' is not implemented for this GPU")
    dtype = tensors[0].dtype if tensors else torch.float32
    types = [*_LACKING_TYPES.items(), *(_LACKING_ON_MPS.items() if is_mps else ())]
    is_lacking = any(dtype == each and re.fullmatch(ops, name) for ops, each in types)
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if is_lacking or (is_whole and re.fullmatch(_FOR_FLOATS, name)):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {dtype}')


def require_one_device(op, name, args, tensors, device):
    """Indices may be on the host, and so may single numbers in some places."""
    for x in tensors:
        is_index = x.is_cpu and is_indexing(name) and any(x is each for each in args[1])
        if not (x.device == device or is_index or _is_number(op, name, args, x)):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {x.device}! (in {name})"
            )


def _is_number(op, name, args, x):
    if not x.is_cpu or x.ndim or (op._schema.is_mutable and x is args[0]):
        return False
    if re.fullmatch(_NUMBER_LAST, name):
        return x is args[2]
    is_pointwise = torch.Tag.pointwise in op.tags and not re.fullmatch(_NO_NUMBERS, name)
    return is_pointwise or re.fullmatch(_TAKE_NUMBERS, name)


def reads_values(op, name, args):
    """Whether the host needs values to go on, as it does to know the size of a selection."""
    if is_indexing(name):
        has_mask = any(x is not None and x.dtype == torch.bool and not x.is_cpu for x in args[1])
        return has_mask and (name == "index" or args[2].numel() > 1)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


@contextmanager
def asserting(name):
    """A CPU raises an error for an index out of range. A GPU's kernel has no way to."""
    try:
        yield
    except (IndexError, RuntimeError) as error:
        is_value = re.search(_BAD_VALUES, str(error)) and "Dimension" not in str(error)
        if is_value and re.fullmatch(_ASSERTING, name):
            raise DeviceAssertion(f"CUDA error: device-side assert in {name}: {error}") from None
        raise
