"""Slow work that a plan asks for. It runs beside the passes, and a later pass is given the outcome.

Equal errands are the same work, so a field that does not tell them apart is left out of the comparison.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from chiasm.checks.results import Result
from chiasm.checks.suite import Check
from chiasm.cluster.status import Description
from chiasm_operator.api.spec import Spec


class Pin(NamedTuple):
    commit: str | None = None
    takes_media: bool | None = None


@dataclass(frozen=True)
class LookUp:
    """Gives a `Pin`."""

    revision: str
    namespace: str
    spec: Spec = field(compare=False)


@dataclass(frozen=True)
class Describe:
    """Gives a `Description`."""

    revision: str
    address: str


@dataclass(frozen=True)
class Examine:
    """Gives results, by each check's key."""

    revision: str
    attempt: str | None
    model: str
    keys: tuple[str, ...]
    checks: list[Check] = field(compare=False)
    baseline: Mapping[str, Result] = field(compare=False)


class Failure(NamedTuple):
    """The errand is tried again for as long as it is wanted."""

    message: str


Errand: TypeAlias = LookUp | Describe | Examine
Outcome: TypeAlias = Pin | Description | dict[str, Result] | Failure
