"""One small network as stored source, as a graph, and as a torch module."""

import numpy as np
import torch
from graph_support import dims, node, placeholder, text_graph
from support import legacy_pickle, op_source, randn
from torch import nn

import torchtfutil as tfutil

KINDS = ["source", "graph", "module"]
X = randn(4, 3)
WEIGHTS = {name: randn(3, 3, seed=i) for i, name in enumerate(["first", "second", "third"], 1)}
_BODY = """
    for name in ("first", "second", "third"):
        with tf.variable_scope(name):
            x = tf.sin(tf.matmul(x, tf.get_variable("weight", [3, 3])))
    return x
"""


class Wave(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, x):
        return torch.sin(x @ self.weight)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = map(Wave, WEIGHTS.values())

    def forward(self, x):
        return self.third(self.second(self.first(x)))


def twin(kind, folder):
    values = {f"{name}/weight": value for name, value in WEIGHTS.items()}
    if kind == "module":
        return tfutil.Network("N", Plain, input_shapes=[[None, 3]])
    if kind == "source":
        return tfutil.load(legacy_pickle(op_source(_BODY, x=(1, 3)), values.items()))
    nodes, last = [placeholder("x", None, 3)], "x"
    for name in WEIGHTS:
        kinds = {"dtype": "type: DT_FLOAT", "shape": f"shape {{ {dims(3, 3)} }}"}
        nodes.append(node(f"{name}/weight", "VariableV2", **kinds))
        nodes.append(node(f"{name}/MatMul", "MatMul", last, f"{name}/weight"))
        nodes.append(node(last := f"{name}/Sin", "Sin", f"{name}/MatMul"))
    np.savez(folder / "weights.npz", **values)
    return tfutil.load_graph(text_graph(folder, *nodes), checkpoint=folder / "weights.npz")
