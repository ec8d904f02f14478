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


class Painter(nn.Module):
    def __init__(self, latent_size, label_size, num_channels):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(latent_size + label_size, num_channels * 96),
            nn.BatchNorm1d(num_channels * 96),
            nn.Unflatten(1, (num_channels, 8, 12)),
        )

    def forward(self, latents, labels):
        return self.body(torch.cat([latents, labels], 1))


class Judge(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(3 * 96, 1))


def linear_judge(images, label_size=0):
    """Scores whose gradient by the image is `weight`, and label logits of zero."""
    weight = tfutil.get_variable("weight", images.shape[1:], initializer=0.125)
    return (images * weight).sum([1, 2, 3]), images.new_zeros(len(images), label_size)


def plain_painter(latents):
    """Its picture does not depend on the random latents."""
    return tfutil.get_variable("picture", [1, 3, 8, 12], initializer=0).expand(
        len(latents), -1, -1, -1
    )
