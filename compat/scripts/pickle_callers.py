"""Telling a library that unpickles its own data from code that may hold a stranger's file."""

from torchtfutil.compat.scripts.call_stack import caller_of, is_in, module_of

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
    return module_of(caller_of(_RELAYS))


def is_self_contained() -> bool:
    """Whether the code that is unpickling reads its own data."""
    frame = caller_of(_RELAYS)
    # A pool may be running `pickle.loads` as a user's task. Then its code does not name it.
    names_a_reader = not _READERS.isdisjoint(frame.f_code.co_names)
    return names_a_reader and is_in(frame, _SELF_CONTAINED)
