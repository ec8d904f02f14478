"""Two simulated GPUs, `sim:0` and `sim:1`, for machines that have none.

Their tensors are plain torch tensors in host memory, and CPU kernels compute them. What they add is
a GPU's manners: they refuse what CUDA or MPS refuse, have random numbers of their own, deliver a
non-blocking download only after a wait, and keep a log of calls, transfers and waits.

torch cannot forget a backend, so `install` is for a process of its own: `pytest --gpu sim`.
"""

import ctypes
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

import device_refusals as refusals
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

NAME, COUNT = "sim", 2
aten, Key = torch.ops.aten, torch._C.DispatchKey
_LACKS_FLOAT64 = "Cannot convert a MPS Tensor to float64 dtype: MPS doesn't support float64."
# Patterns of op names.
_AUTOCAST_DOWN = "conv(_transpose)?.d|convolution|b?mm|mv|matmul|addmm|baddbmm|linear|einsum|prelu"
_AUTOCAST_UP = (
    "exp(m1)?|log(1p|2)?|pow|reciprocal|rsqrt|softplus|(log_)?softmax|(cum)?(sum|prod)"
    "|(layer_|group_)?norm|upsample_(nearest|bilinear)2d"
)


@dataclass
class Log:
    """Each entry ends with the line outside torch that caused it."""

    calls: list = field(default_factory=list)  # (op, place)
    waits: list = field(default_factory=list)  # (reason, place)
    uploads: list = field(default_factory=list)  # (bytes, place), as are the next two
    downloads: list = field(default_factory=list)
    moves: list = field(default_factory=list)  # from one GPU to another


class _State:
    logs: ClassVar[list] = []
    under_way: ClassVar[list] = []  # downloads: (device, target, values)
    generators: ClassVar[list] = [torch.Generator().manual_seed(i) for i in range(COUNT)]
    made: ClassVar[dict] = {}  # the generators that were made for a GPU, by address
    drawing = threading.RLock()
    has_float64 = True
    current = 0
    libraries: ClassVar[list] = []  # a registration lasts as long as its library


@contextmanager
def logged():
    _State.logs.append(log := Log())
    try:
        yield log
    finally:
        _State.logs[:] = [each for each in _State.logs if each is not log]


@contextmanager
def like_mps():
    _State.has_float64 = False
    try:
        yield
    finally:
        _State.has_float64 = True


def _note(kind, what):
    if _State.logs:
        frame, inner = sys._getframe(), (__file__, str(Path(torch.__file__).parent))
        while frame.f_back and frame.f_code.co_filename.startswith(inner):
            frame = frame.f_back
        for log in _State.logs:
            getattr(log, kind).append((what, f"{frame.f_code.co_filename}:{frame.f_lineno}"))


def _wait(reason, downloads):
    _note("waits", reason)
    for _, target, values in downloads:
        target.copy_(values)
    _State.under_way[:] = [x for x in _State.under_way if not any(x is y for y in downloads)]


def _under_way(device):
    return [each for each in _State.under_way if each[0] == _indexed(device)]


def _indexed(device=None):
    index = device if isinstance(device, int) else torch.device(device or NAME).index
    if index is not None and index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch.device(NAME, _State.current if index is None else index)


# Memory

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on(device, x):
    """A device tensor that shares the CPU tensor's memory. DLPack lets us relabel its device."""
    if x.dtype in (torch.float64, torch.complex128) and not _State.has_float64:
        raise TypeError(_LACKS_FLOAT64)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage())
    capsule = to_dlpack(memory)
    label = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    label[:] = 12, device.index  # kDLExtDev
    with torch._C._AutoDispatchBelowADInplaceOrView():
        y = from_dlpack(capsule)
        y.untyped_storage().host = x.untyped_storage()
        y = aten.view.dtype(aten.as_strided.default._op_dk(Key.CPU, y, [0], [1]), x.dtype)
        return aten.as_strided.default._op_dk(Key.CPU, y, x.shape, x.stride(), x.storage_offset())


def _host(x):
    """The CPU tensor that shares a device tensor's memory."""
    if x.device.type != NAME:
        return x
    y = torch.empty(0, dtype=x.dtype, device="cpu")
    y.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())
    return y.conj() if x.is_conj() else torch._neg_view(y) if x.is_neg() else y


def _cloned_storage(storage, clone=torch.UntypedStorage.clone):
    """For `deepcopy`. A backend in Python has no allocator, and torch would crash without one."""
    if storage.device.type != NAME:
        return clone(storage)
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return memory.clone().untyped_storage()


# Kernels


def _create(op, *args, device=None, **kwargs):
    return _on(_indexed(device), op(*args, device="cpu", **{**kwargs, "pin_memory": False}))


def _copy(target, source, non_blocking=False):
    size = source.numel() * source.element_size()
    if source.device == target.device:
        _note("calls", "copy_")
    elif size:
        _note("uploads" if source.is_cpu else "downloads" if target.is_cpu else "moves", size)
        if target.is_cpu and non_blocking:
            _State.under_way.append((source.device, target.detach(), _host(source).clone()))
            return target.fill_(float("nan") if target.is_floating_point() else 113)
        if (source.is_cpu or target.is_cpu) and not non_blocking:  # CUDA waits in both directions
            device = target.device if source.is_cpu else source.device
            _wait("upload" if source.is_cpu else "download", _under_way(device))
    _host(target).copy_(_host(source))
    return target


def _to_copy(x, *, non_blocking=False, **options):
    """torch's own would ask for pinned memory, which a backend in Python cannot give."""
    options = {"device": x.device, **{k: v for k, v in options.items() if v is not None}}
    return torch.empty_like(x, **options).copy_(x, non_blocking)


def _resize(x, size, memory_format=None):
    return _take_over(x, _host(x).clone().resize_(size, memory_format=memory_format))


def _take_over(x, values):
    y = _on(x.device, values)
    layout = y.untyped_storage(), y.storage_offset(), y.shape, y.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(Key.CPU, x, *layout)


def _compute(op, *args, **kwargs):
    name, tensors = op.overloadpacket.__name__, list(filter(torch.is_tensor, _flat(args, kwargs)))
    device = next((x.device for x in tensors if x.device.type == NAME), None)
    device = device or _indexed(kwargs.get("device"))
    _refuse(op, name, args, kwargs, tensors, device)
    _note("calls", name)
    if refusals.reads_values(op, name, args):
        _wait(name, _under_way(device))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    hosts = {id(x): _host(x) for x in tensors}
    args, values = _mapped(lambda x: hosts[id(x)], (args, list(kwargs.values())))
    kwargs = dict(zip(kwargs, values, strict=True))
    kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    # A number that torch has wrapped as a tensor arrives as a number again.
    op = op.overloadpacket if name.startswith(("bitwise_", "remainder", "fmod", "xlogy")) else op
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), refusals.asserting(name):
        if is_random:
            results = _draw(device, op, args, kwargs)
        elif name.startswith("convolution") and args[0].element_size() == 2:
            # A GPU sums in float32, and a CPU is slow in 16 bits.
            results = op(*_mapped(torch.Tensor.float, args), **kwargs)
            results = _mapped(lambda x: x.to(args[0].dtype), results)
        else:
            results = op(*args, **kwargs)
    given = {id(hosts[id(x)]): x for x in tensors}

    def back(y):
        if (x := given.get(id(y))) is None:
            return _on(device, y)
        return x if x.shape == y.shape else _take_over(x, y)  # `out` may have been resized

    return _mapped(back, results)


def _flat(args, kwargs):
    values = *args, *kwargs.values()
    return [x for each in values for x in (each if isinstance(each, list | tuple) else [each])]


def _mapped(function, x):
    if isinstance(x, list | tuple):
        return type(x)([_mapped(function, each) for each in x])
    return function(x) if torch.is_tensor(x) else x


def _refuse(op, name, args, kwargs, tensors, device):
    refusals.require_one_device(op, name, args, tensors, device)
    refusals.require_kernel(name, tensors, is_mps=not _State.has_float64)
    for x in args[1] if refusals.is_indexing(name) else ():
        if x is not None and x.is_cpu:
            _copy(torch.empty_like(x, device=device), x)
    for x in _flat(args, kwargs):
        if isinstance(x, torch.Generator) and x._cdata not in _State.made:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")


def _draw(device, op, args, kwargs):
    own, cpu = _State.generators[device.index], torch.default_generator
    with _State.drawing:
        before = cpu.get_state()
        cpu.set_state(own.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            own.set_state(cpu.get_state())
            cpu.set_state(before)


class _AnyGenerator(type(torch._C.Generator)):
    def __instancecheck__(cls, x):
        return isinstance(x, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Stands for `torch.Generator`, which a backend in Python cannot extend."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return torch._C.Generator(device)
        generator = super().__new__(cls)
        generator.place, _State.made[generator._cdata] = _indexed(device), generator
        return generator

    device = property(lambda self: self.place)


def _autocast(op, is_down, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if is_down else torch.float32

    def cast(x):
        is_cast = x.device.type == NAME and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if is_cast else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
        return op(*_mapped(cast, args), **kwargs)


def _lstm_cell(from_input, from_state, memory, *biases):
    """torch's recurrent layers call these two on any GPU, and a CPU has no kernels for them."""
    gates = from_input + from_state + sum(each for each in biases if each is not None)
    entry, forget, news, exit = gates.chunk(4, 1)
    memory = forget.sigmoid() * memory + entry.sigmoid() * news.tanh()
    return exit.sigmoid() * memory.tanh(), memory, gates


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    a = (from_input if input_bias is None else from_input + input_bias).chunk(3, 1)
    b = (from_state if state_bias is None else from_state + state_bias).chunk(3, 1)
    news = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return news + (a[1] + b[1]).sigmoid() * (state - news), news


# The module `torch.sim`, which stands for `torch.cuda`


@dataclass
class _Event:
    downloads: list

    def query(self):
        """At worst a GPU gets here only when the host waits, for this or for something later."""
        return bool(self.downloads) and not any(
            x is y for x in _State.under_way for y in self.downloads
        )

    def synchronize(self):
        _wait("event", [x for x in _State.under_way if any(x is y for y in self.downloads)])


@dataclass
class _Stream:
    device: torch.device

    def record_event(self):
        return _Event(_under_way(self.device))


class _Module:
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: COUNT)
    current_device = staticmethod(lambda: _State.current)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])

    def set_device(self, device):
        _State.current = _indexed(device).index

    def current_stream(self, device=None):
        return _Stream(_indexed(device))

    def synchronize(self, device=None):
        _wait("synchronize", _under_way(device))

    def manual_seed_all(self, seed):
        for generator in _State.generators:
            generator.manual_seed(seed + 1)  # a GPU does not draw the CPU's numbers

    def manual_seed(self, seed):
        _State.generators[_State.current].manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return _State.generators[_indexed(device).index].get_state()

    def set_rng_state(self, state, device=None):
        _State.generators[_indexed(device).index].set_state(state)


def _ops(key):
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        space, name, overload = re.fullmatch(r"(.*)::([^.]*)\.?(.*)", full_name).groups()
        if space == "aten":
            yield name, getattr(getattr(aten, name), overload or "default")


def install():
    if _State.libraries:
        return
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    # Autograd would keep a thread for each device, and a backend in Python can declare only one.
    # The switch is for one thread, and `inference_mode(False)` resets it.
    in_one_thread = torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = in_one_thread(torch.autograd._engine_run_backward)
    torch.UntypedStorage.clone, torch.Generator = _cloned_storage, _Generator
    ops, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _State.libraries += ops, fallbacks
    above_autograd = {
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_gru_cell.default: _gru_cell,
        aten._has_compatible_shallow_copy_type.default: lambda *_: True,  # for `x.data = y`
    }
    kernels = {
        op: partial(op._op_dk, Key.CPU) if op.is_view or name == "set_" else partial(_compute, op)
        for name, op in _ops("CPU")
    }
    for op in (aten.convolution.default, aten.convolution_backward.default):
        kernels[op] = partial(_compute, op)
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        kernels[op] = partial(_create, op)
    kernels |= {aten.copy_.default: _copy, aten._to_copy.default: _to_copy}
    # Second derivatives use zeros without memory, which could not be relabelled.
    kernels[aten._efficientzerotensor.default] = partial(_create, aten.zeros.default)
    for op, kernel in {**kernels, **above_autograd, aten.resize_.default: _resize}.items():
        ops.impl(op, kernel, "PrivateUse1")
    for op, kernel in above_autograd.items():
        ops.impl(op, kernel, "AutogradPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, op in _ops("AutocastCUDA"):
        if (is_down := re.fullmatch(_AUTOCAST_DOWN, name)) or re.fullmatch(_AUTOCAST_UP, name):
            ops.impl(op, partial(_autocast, op, is_down), "AutocastPrivateUse1")
