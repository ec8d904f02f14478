"""Matching variables by name for a copy, and the report and messages about the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtfutil.base.errors import Error, counted, listing, warn


@dataclass(frozen=True)
class CopyReport:
    """`missing` are the target's variables without a partner, and `unused` are the source's."""

    copied: list[str]
    missing: list[str]
    unused: list[str]

    def __str__(self) -> str:
        return "; ".join([f"{counted(len(self.copied), 'variable')} copied", *self.leftovers()])

    def leftovers(self, target: str = "the target", source: str = "the source") -> list[str]:
        """A line for each side that has unmatched names."""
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
    """Describes each variable that has another shape in the source than in the target."""
    return [
        f"{name} is {list(source[name].shape)} in {source_name} but {list(variable.shape)} in "
        f"{target_name}"
        for name, variable in target.items()
        if name in source and tuple(source[name].shape) != tuple(variable.shape)
    ]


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
