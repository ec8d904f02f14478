"""Telling a library that unpickles its own data from code that may hold a stranger's file."""

import sys
from types import FrameType

# These read only what they wrote: messages between their processes, and their caches. A library
# that opens a file for its caller, as NumPy, pandas and joblib do, must never be listed.
_SELF_CONTAINED = (
    *("multiprocessing", "multiprocess", "joblib.externals.loky", "ipyparallel", "horovod"),
    *("dask.multiprocessing", "distributed.protocol", "ray._private", "cpuinfo"),
    *("IPython", "ipykernel", "pickleshare", "jedi", "parso", "lib2to3", "blib2to3"),
    *("numba", "jinja2.bccache", "scipy._lib"),
    *("torch.multiprocessing", "torch.utils.data.datapipes.datapipe"),
    *("torch.distributed.distributed_c10d", "torch.distributed.elastic", "torch.distributed.rpc"),
    *("torch._dynamo", "torch._functorch", "torch._inductor", "torch._vendor", "torch.fx"),
    "torch.utils._config_module",
    "torchtfutil.compat.formats.pickles",  # for `load(trust=True)`
)
# These only pass a request on, so the module that called them is the one to judge.
_RELAYS = ("pickle", "dill", "torchtfutil.compat.scripts.guarded_pickle", __name__)
_READERS = frozenset(("load", "loads", "find_class"))


def caller() -> str:
    """The name of the module that is unpickling."""
    return _module_of(_calling_frame())


def is_self_contained() -> bool:
    """Whether the code that is unpickling reads its own data."""
    frame = _calling_frame()
    # A pool may be running `pickle.loads` as a user's task. Then its code does not name it.
    names_a_reader = not _READERS.isdisjoint(frame.f_code.co_names)
    return names_a_reader and _is_in(frame, _SELF_CONTAINED)


def _calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None and _is_in(frame, _RELAYS):
        frame = frame.f_back
    return frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{_module_of(frame)}.".startswith(tuple(f"{each}." for each in packages))
