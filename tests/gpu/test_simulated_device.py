"""Each refusal and each count of the simulated GPU can fire."""

import pytest
import torch
import torch.nn.functional as F
from device_refusals import DeviceAssertion
from simulated_device import like_mps

pytestmark = pytest.mark.usefixtures("logged")  # which skips them on a real GPU
ONE = torch.tensor(1.0)
MIXED, LACKING = (RuntimeError, "same device"), (NotImplementedError, "not implemented")
FATAL = DeviceAssertion, "device-side"

#: Each is given a matrix of ones, and works on a CPU unless it is fatal.
REFUSED = {
    "a host vector": (lambda x: x + torch.ones(2), *MIXED),
    "a host number in a list": (lambda x: torch.stack([x[0, 0], ONE]), *MIXED),
    "a host number as a bound": (lambda x: x.clamp(ONE, ONE), *MIXED),
    "a host number as the first factor": (lambda x: x.addcmul(ONE, x), *MIXED),
    "a host number that is written": (lambda x: ONE.clone().add_(x[0, 0]), *MIXED),
    "host places": (lambda x: x.index_select(0, torch.tensor([0])), *MIXED),
    "a host generator": (lambda x: x.normal_(generator=torch.Generator()), RuntimeError, "'cpu'"),
    "NumPy": (lambda x: x.numpy(), TypeError, "numpy"),
    "integer products": (lambda x: x.int() @ x.int(), *LACKING),
    "integer convolutions": (lambda x: F.conv1d(x.long()[None], x.long()[None]), *LACKING),
    "integer pooling": (lambda x: F.max_pool2d(x.int()[None], 2), *LACKING),
    "float16 in igamma": (lambda x: x.half().igamma(x.half()), *LACKING),
    "an op without a kernel": (lambda x: x.histogram(2), *LACKING),
    "an index": (lambda x: x[x.long() * 2], *FATAL),
    "a negative place": (lambda x: x.index_select(0, -x[0].long()), *FATAL),
    "a place to read": (lambda x: x.gather(0, x.long() * 2), *FATAL),
    "a place to write": (lambda x: x.index_add(0, x[0].long() * 2, x), *FATAL),
    "chances": (lambda x: torch.multinomial(x * torch.nan, 1, True), *FATAL),
}
REFUSED_BY_MPS = {
    "float64": (lambda x: x.double(), TypeError, "float64"),
    "an op without a kernel": (lambda x: torch.linalg.eigh(x), *LACKING),
    "int64 in scatter_reduce": (
        lambda x: x.long().scatter_reduce(0, x.long(), x.long(), "prod"),
        *LACKING,
    ),
}
WAITING = {
    "item": lambda x: x[0, 0].item(),
    "bool": lambda x: bool(x[0, 0]),
    "tolist": lambda x: x.tolist(),
    "a mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "an upload": lambda x: torch.tensor([1, 2], device=x.device),
    "host indices": lambda x: x[torch.tensor([0, 1])],
    "synchronize": lambda x: torch.sim.synchronize(),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(gpu, case):
    call, error, words = REFUSED[case]
    with pytest.raises(error, match=words):
        call(torch.ones(2, 2, device=gpu))
    if error is not DeviceAssertion:
        call(torch.ones(2, 2))


@pytest.mark.parametrize("case", REFUSED_BY_MPS)
def test_refusals_like_mps(gpu, case):
    call, error, words = REFUSED_BY_MPS[case]
    call(x := torch.ones(2, 2, device=gpu))
    with like_mps(), pytest.raises(error, match=words):
        call(x)


def test_two_gpus_do_not_mix(logged):
    a, b = (torch.ones((), device=f"sim:{index}") for index in range(2))
    with pytest.raises(RuntimeError, match="sim:0 and sim:1"):
        a + b
    with logged() as log:
        total = a + b.to(a.device) + ONE
    assert ([size for size, _ in log.moves], log.waits, total.item()) == ([4], [], 3)
    assert [name for name, _ in log.calls] == ["add", "add"]


@pytest.mark.parametrize("case", WAITING)
def test_waits(gpu, logged, case):
    x = torch.ones(2, 2, device=gpu)
    with logged() as log:
        WAITING[case](x)
    assert [__file__ in place for _, place in log.waits] == [True]


def test_a_download_without_a_wait_has_not_arrived(gpu, logged):
    with logged() as log:
        x = torch.ones(3).to(gpu, non_blocking=True).to("cpu", non_blocking=True)
    assert ([size for size, _ in log.uploads + log.downloads], log.waits) == ([12, 12], [])
    assert x.isnan().all()
    torch.sim.current_stream().record_event().synchronize()
    assert x.tolist() == [1, 1, 1]
