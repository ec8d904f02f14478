"""`tf.DeviceSpec`: the name of a device, in parts."""

import re
from dataclasses import dataclass
from typing import Any

from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.scripts.program_names import program

_SPEC = re.compile(
    r"/?(?:job:(\w+)/?)?(?:replica:(\d+)/?)?(?:task:(\d+)/?)?"
    r"(?:(?:device:|(?=(?i:[cg]pu)))(\w+)(?::(?:(\d+)|\*))?)?"
)


@program("DeviceSpec", "python.framework.device.DeviceSpec")
@dataclass(unsafe_hash=True)
class DeviceSpec:
    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        if self.device_type in ("cpu", "gpu"):
            self.device_type = self.device_type.upper()

    @classmethod
    def from_string(cls, spec: str) -> "DeviceSpec":
        if not (match := _SPEC.fullmatch(spec)):
            raise ValueError(f"{spec!r} is not like '/job:worker/task:0/device:GPU:1'.")
        parts: list[Any] = [int(x) if x and x.isdigit() else x for x in match.groups()]
        return cls(*parts)

    def merge_from(self, dev: "DeviceSpec") -> None:
        vars(self).update({k: v for k, v in vars(dev).items() if v is not None})

    def to_string(self) -> str:
        parts = {"job": self.job, "replica": self.replica, "task": self.task}
        index = "*" if self.device_index is None else self.device_index
        parts["device"] = self.device_type and f"{self.device_type}:{index}"
        return "".join(f"/{k}:{v}" for k, v in parts.items() if v is not None)


@program("train.replica_device_setter")
def replica_device_setter(
    ps_tasks: int = 0,
    ps_device: str = "/job:ps",
    worker_device: str = "/job:worker",
    merge_devices: bool = True,
    cluster: Any = None,
    ps_ops: Any = None,
    ps_strategy: Any = None,
) -> None:
    """Without parameter servers it places nothing, as in TensorFlow."""
    if ps_tasks or cluster is not None:
        supervisor.unsupported("parameter servers")
