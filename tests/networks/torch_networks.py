"""Networks written in torch, of each kind that `Network` takes."""

import torch
from torch import nn

import torchtfutil as tfutil


class Classifier(nn.Module):
    def __init__(self, width=4, scale=1.0):
        super().__init__()
        self.scale = scale
        self.hidden = nn.Linear(3, width)
        self.norm = nn.BatchNorm1d(width)
        self.act = nn.ReLU(inplace=True)
        self.head = nn.Linear(width, 2)
        nn.init.constant_(self.head.bias, 7)

    def forward(self, features, shift=0.0):
        return self.head(self.act(self.norm(self.hidden(features)))) * self.scale + shift


def make_classifier(width):
    return Classifier(width)


def perceptron(features, width=4, scale=1.0, is_training=False):
    calls = tfutil.get_variable("calls", initializer=0.0, trainable=False)
    if is_training:
        calls += 1
    x = features
    for name, units in (("Hidden", width), ("Head", 2)):
        with tfutil.variable_scope(name):
            weight = tfutil.get_variable("weight", [x.shape[1], units], initializer=torch.randn)
            x = torch.tanh(x @ weight + tfutil.get_variable("bias", [units], initializer=7))
    return x * scale


def nested(features, components, **kwargs):
    if "inner" not in components:
        components.inner = tfutil.Network("Inner", perceptron, input_shapes=[[None, 3]], **kwargs)
    gain = tfutil.get_variable("gain", [2], initializer=nn.init.ones_)
    return components.inner(features, **kwargs) * gain


def stack(activation):
    return nn.Sequential(nn.Linear(3, 2), activation())
