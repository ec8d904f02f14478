"""Quick looks at the size of values. Only for a CPU, since another device would be waited for."""

import math

from torch import Tensor

#: A product of three such values is finite in float32, in any order.
MODERATE = 2.0**40


def peak(x: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not x.numel():
        return 0.0
    x = x.detach()  # `aminmax` would first copy a channels-last image
    return max(-x.amin().item(), x.amax().item())  # a NaN shows in both


def is_power_of_two(number: float) -> bool:
    """Whether its reciprocal is exact."""
    return abs(math.frexp(number)[0]) == 0.5


def is_moderate(x: object) -> bool:
    return not (isinstance(x, Tensor) and x.is_floating_point()) or peak(x) <= MODERATE
