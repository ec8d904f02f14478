"""Moving values between networks by variable name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchtfutil.base.errors import Error, counted, listing, warn
from torchtfutil.network.module_state import ModuleState, Parts, fill, resizable


@dataclass(frozen=True)
class CopyReport:
    """`missing` are the target's variables without a partner, and `unused` are the source's."""

    copied: list[str]
    missing: list[str]
    unused: list[str]

    def __str__(self) -> str:
        return "; ".join([f"{counted(len(self.copied), 'variable')} copied", *self.leftovers()])

    def leftovers(self, target: str = "the target", source: str = "the source") -> list[str]:
        sides = ((target, self.missing), (source, self.unused))
        return [f"only in {side}: {listing(names)}" for side, names in sides if names]


def match(target: Mapping[str, Any], source: Mapping[str, Any]) -> CopyReport:
    return CopyReport(
        copied=[name for name in target if name in source],
        missing=[name for name in target if name not in source],
        unused=[name for name in source if name not in target],
    )


def misfits(
    target: Mapping[str, Any], source: Mapping[str, Any], target_name: str, source_name: str
) -> list[str]:
    """A description of each pair of namesakes whose shapes differ."""
    return [
        f"{name} is {list(source[name].shape)} in {source_name} but {list(variable.shape)} in "
        f"{target_name}"
        for name, variable in target.items()
        if name in source and tuple(source[name].shape) != tuple(variable.shape)
    ]


def of_fixed_size(variables: Mapping[str, torch.Tensor], parts: Parts) -> dict[str, torch.Tensor]:
    growing = resizable(parts)
    return {name: each for name, each in variables.items() if name not in growing}


def copy_by_name(
    target: Mapping[str, torch.Tensor],
    source: Mapping[str, Any],
    target_name: str,
    source_name: str,
    strict: bool,
    parts: Parts,
    state: ModuleState,
) -> CopyReport:
    """Copy all that match, or nothing if a shape differs or `strict` finds a leftover.

    `state` goes into `parts`, the target's torch modules.
    """
    report = match(target, source)
    problems = report.leftovers(target_name, source_name) if strict else []
    if wrong := misfits(of_fixed_size(target, parts), source, target_name, source_name):
        problems.append(listing(wrong, 4))
    if problems:
        raise mismatch_error(problems, target_name, source_name)
    fill(parts, [(name, target[name], source[name]) for name in report.copied], state)
    warn_of_missing(report, target_name, source_name)
    if report.unused:
        warn(
            f"{target_name} has no place for {counted(len(report.unused), 'variable')} of "
            f"{source_name}, which were not copied: {listing(report.unused)}."
        )
    return report


def mismatch_error(problems: list[str], target_name: str, source_name: str) -> Error:
    return Error(
        f"The variables of {source_name} do not fit {target_name}: {'; '.join(problems)}. "
        "Nothing was copied."
    )


def warn_of_missing(report: CopyReport, target_name: str, source_name: str) -> None:
    if report.missing:
        warn(
            f"{source_name} has no value for {counted(len(report.missing), 'variable')} of "
            f"{target_name}, left as before or as initialised: {listing(report.missing)}."
        )
