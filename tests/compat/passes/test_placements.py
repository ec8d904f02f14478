import torch
from program_support import stand_in
from torch._subclasses.fake_tensor import FakeTensorMode

from torchtfutil.compat.ir.blocks import Block, Context
from torchtfutil.compat.passes import placements
from torchtfutil.compat.runtime.compiler import compile_run


def test_each_tower_runs_on_its_gpu(monkeypatch):
    """On fake tensors, which refuse operands from two devices as real ones do."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    tf = stand_in()
    with tf.Graph().as_default() as graph:
        x, towers = tf.placeholder(tf.float32, [None, 3]), []
        for number in range(3):
            with tf.device(f"/gpu:{number}"):
                y = tf.exp(x) + tf.ones_like(x) + sum(towers, tf.random_normal(tf.shape(x)))
                towers.append(y * x)
        run = compile_run(graph.trace, [*towers, tf.add_n(towers)], [x])
    placements.place(run.block.graph)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fed = torch.ones(2, 3, device="cuda:0")
        results = Block(run.block.graph)(Context(None, fed.device), fed)
    assert [each.device.index for each in results] == [0, 1, 0, 0]
