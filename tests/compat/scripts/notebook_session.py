"""A program that calls `install` late, and then uses libraries that pickle for themselves."""

import concurrent.futures
import copy
import datetime
import fractions
import functools
import io
import multiprocessing
import os
import pickle
import shelve
import sys
from pathlib import Path
from pickle import Unpickler, load
from pickle import loads as renamed

import numpy as np
import pytest
import torch

import torchtfutil

held = functools.partial(pickle.loads)  # where no search finds it


class Early(pickle.Unpickler):
    def find_class(self, module, name):
        return super().find_class(module, name)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def open_in_worker(data):
    try:
        return pickle.loads(data).name
    except torchtfutil.Error as error:
        return fractions.Fraction("mkdir" in str(error))


def use_libraries(network, bad):
    own = fractions.Fraction(1)
    for method in ("fork", "spawn"):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert list(pool.map(open_in_worker, [network, bad])) == ["N", own]
            assert "mkdir" in str(pool.submit(pickle.loads, bad).exception())
    rows = [(torch.ones(2), own)]
    loader = torch.utils.data.DataLoader(
        rows, None, num_workers=1, collate_fn=tuple, multiprocessing_context="fork"
    )
    assert [(x.tolist(), y) for x, y in loader] == [([1, 1], own)]

    layer = torch.nn.Linear(2, 2)
    for is_zip in (True, False):
        torch.save(layer, "layer", _use_new_zipfile_serialization=is_zip)
        assert torch.equal(torch.load("layer", weights_only=False).weight, layer.weight)
        torch.save(
            copy.deepcopy(layer).state_dict(), "state", _use_new_zipfile_serialization=is_zip
        )
        assert torch.equal(torch.load("state")["weight"], layer.weight)

    store, wait = torch.distributed.HashStore(), datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=wait)
    torch.distributed.all_gather_object(gathered := [None], rows[0])
    assert (gathered[0][0].tolist(), gathered[0][1]) == ([1, 1], own)
    torch.distributed.destroy_process_group()


def main():
    network, bad = Path(sys.argv[1]).read_bytes(), pickle.dumps(MakesAFolder())
    torchtfutil.compat.install()
    import tensorflow as tf

    assert renamed(pickle.dumps([1])) == [1] and tf.get_default_session() is None
    readers = [
        renamed,
        lambda data: load(io.BytesIO(data)),
        lambda data: Unpickler(io.BytesIO(data)).load(),
        lambda data: Early(io.BytesIO(data)).load(),
        lambda data: shelve.Shelf({b"key": data})["key"],
    ]
    assert {read(network).name for read in readers} == {"N"}
    readers += [
        held,
        pickle._loads,
        multiprocessing.reduction.ForkingPickler.loads,
        lambda data: np.load(io.BytesIO(data), allow_pickle=True),
        lambda data: torch.load(io.BytesIO(data), weights_only=False),
    ]
    for read in readers:
        with pytest.raises(pickle.UnpicklingError) as caught:
            read(bad)
        assert "install(trust=True)" in f"{caught.value} {caught.value.__cause__}"
    use_libraries(network, bad)
    assert not Path("marker").exists()

    torchtfutil.compat.install(trust=True)
    for read in readers[:-1]:
        read(bad)
        Path("marker").rmdir()


if __name__ == "__main__":
    main()
