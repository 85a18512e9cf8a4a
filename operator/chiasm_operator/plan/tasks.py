"""Declares the slow work that a plan can ask for, and its outcomes.

A task runs in the background, and a later reconcile pass is given its outcome. Tasks that compare equal are the same
work, so fields that only carry inputs are left out of the comparison.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from chiasm.checks.results import Result
from chiasm.checks.suite import Check
from chiasm.cluster.status import Description
from chiasm_operator.api.spec import Spec


class ResolvedCommit(NamedTuple):
    """The Hub commit that a revision will load, and whether that checkpoint needs an encoder (None if unknown)."""

    commit: str | None = None
    takes_media: bool | None = None


@dataclass(frozen=True)
class LookUpCommit:
    """Resolves the spec's Hub branch or tag. The outcome is a `ResolvedCommit`."""

    revision: str
    namespace: str
    spec: Spec = field(compare=False)


@dataclass(frozen=True)
class DescribeDecoder:
    """Asks a decoder pod for its limits and output format. The outcome is a `Description`."""

    revision: str
    address: str


@dataclass(frozen=True)
class RunChecks:
    """Runs rollout checks on a revision through the gateway. The outcome maps each check's key to its result."""

    revision: str
    attempt: str | None
    model: str
    keys: tuple[str, ...]
    checks: list[Check] = field(compare=False)
    baseline: Mapping[str, Result] = field(compare=False)


class Failure(NamedTuple):
    """The outcome of a task whose last try failed. The task is retried for as long as the plan asks for it."""

    message: str


Task: TypeAlias = LookUpCommit | DescribeDecoder | RunChecks
Outcome: TypeAlias = ResolvedCommit | Description | dict[str, Result] | Failure
