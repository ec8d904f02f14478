"""Collectives for the simulated GPUs, which stand for NCCL. Gloo does the work.

Like NCCL's, they take no tensor on the host, and the host does not wait for them.
"""

import simulated_device
import torch
import torch.distributed as dist

NAME = "simulated_nccl"


class _Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def allreduce(self, tensors, options=None):
        self._gloo.allreduce(_hosts(tensors), options or dist.AllreduceOptions()).wait()
        return _done(tensors)

    def broadcast(self, tensors, options):
        self._gloo.broadcast(_hosts(tensors), options).wait()
        return _done(tensors)

    def allgather(self, results, tensors, options=None):
        self._gloo.allgather(list(map(_hosts, results)), _hosts(tensors)).wait()
        return _done(results)


def _hosts(tensors):
    own = torch.device(simulated_device.NAME, torch.sim.current_device())
    if wrong := {each.device for each in tensors} - {own}:
        raise RuntimeError(f"This rank's collectives take tensors on {own}, not on {wrong}")
    return list(map(simulated_device._host, tensors))


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def install():
    simulated_device.install()
    dist.Backend.register_backend(NAME, _Group, devices=[simulated_device.NAME])
