"""Pure kernels that look inside strings."""

import operator

import torch
from torch import Tensor

from torchtfutil.compat.ir.blocks import Context
from torchtfutil.compat.kernels.string_values import Strings, elementwise


def add(context: Context, x: Strings, y: Strings) -> Strings:
    return Strings(elementwise(operator.add, x, y))


def equal(context: Context, x: Strings, y: Strings) -> Tensor:
    return torch.from_numpy(elementwise(operator.eq, x, y).astype(bool)).to(context.device)


def not_equal(context: Context, x: Strings, y: Strings) -> Tensor:
    return ~equal(context, x, y)


#: What stands in for the kernel of an arithmetic op when its operands are strings.
IN_PLACE_OF = {torch.add: add, torch.eq: equal, torch.ne: not_equal}
