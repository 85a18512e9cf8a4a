"""All that a plan is made from."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from chiasm.checks.results import Result
from chiasm.checks.suite import Check, built_in_checks
from chiasm.cluster import objects
from chiasm.cluster.objects import REVISION_LABEL, ROLE_LABEL, Kind, label
from chiasm.cluster.status import Revision, Role, Status
from chiasm.documents import Json
from chiasm.settings import OperatorSettings
from chiasm_operator.api.names import Names
from chiasm_operator.api.spec import Spec
from chiasm_operator.plan.pod_diagnosis import Cause, find_eviction, find_problem, is_on_first_try, is_over
from chiasm_operator.plan.pod_template import images
from chiasm_operator.plan.tasks import Errand, Outcome


class Move(NamedTuple):
    """An autoscaler's advice. It lapses once the count is no longer `before`."""

    before: int
    after: int


@dataclass(frozen=True)
class Observed:
    settings: OperatorSettings
    now: datetime
    resource: Json
    spec: Spec
    status: Status
    children: list[Json] = field(default_factory=list)
    pods: list[Json] = field(default_factory=list)
    taken_names: Mapping[str, str] = field(default_factory=dict)  # with the resource that has each
    may_roll: bool = True
    moves: Mapping[Role, Move] = field(default_factory=dict)
    demand: Mapping[tuple[str, Role], datetime] = field(default_factory=dict)  # the latest, by revision and role
    outcomes: Mapping[Errand, Outcome] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)  # of writes, by revision, or "" for the rest

    @cached_property
    def names(self) -> Names:
        return Names(self.resource["metadata"]["name"])

    @cached_property
    def spec_digest(self) -> str:
        return self.spec.digest(images(self.spec, self.settings))

    @cached_property
    def checks(self) -> list[Check]:
        return [*built_in_checks(), *self.spec.rollout.checks]

    @cached_property
    def check_keys(self) -> Set[str]:
        return {check.key for check in self.checks}

    def children_of(self, revision: Revision, kind: Kind | None = None, role: Role | None = None) -> list[Json]:
        found = _select(self.children, revision, role)
        return [child for child in found if kind is None or child["kind"] == kind.name]

    def pods_of(self, revision: Revision, role: Role | None = None) -> list[Json]:
        """Without those that have ended, or that a dead node will never report gone."""
        return [pod for pod in _select(self.pods, revision, role) if not is_over(pod, self.now)]

    def ready(self, revision: Revision, role: Role) -> int:
        return sum(map(objects.is_ready, self.pods_of(revision, role)))

    def can_answer(self, revision: Revision) -> bool:
        return all(self.ready(revision, role) for role in revision.roles)

    def problem(self, revision: Revision, *, patient: bool = False) -> Cause | None:
        """`patient` leaves out what a pod's next try may cure."""
        if refusal := self.refusals.get(revision.name):
            return Cause("Rejected", refusal)
        deployments = [each for role in revision.roles for each in self.children_of(revision, objects.DEPLOYMENT, role)]
        pods = [pod for role in revision.roles for pod in self.pods_of(revision, role)]
        if patient:
            return find_problem(deployments, [pod for pod in pods if not is_on_first_try(pod, self.now)])
        unready = [role for role in revision.roles if self.pods_of(revision, role) and not self.ready(revision, role)]
        earlier = [pod for role in unready for pod in _select(self.pods, revision, role)]
        return find_problem(deployments, pods) or find_eviction(earlier, self.now)

    def live_replicas(self, revision: Revision) -> dict[Role, int]:
        found = {role: self.children_of(revision, objects.DEPLOYMENT, role) for role in revision.roles}
        return {role: int(deployments[0]["spec"]["replicas"]) for role, deployments in found.items() if deployments}

    def records(self, revision: Revision) -> list[Json]:
        """The ControllerRevisions with results that count: for a candidate, those of its present attempt."""
        return [
            child
            for child in self.children_of(revision, objects.CONTROLLER_REVISION)
            if self.check_keys & child["data"].get("results", {}).keys()
            and revision.judged_by in (None, child["data"].get("attempt"))
        ]

    def results(self, revision: Revision) -> dict[str, Result]:
        return {
            key: Result.model_validate(result)
            for child in self.records(revision)
            for key, result in child["data"]["results"].items()
        }

    def seconds_since(self, moment: datetime) -> float:
        return (self.now - moment).total_seconds()


def _select(items: list[Json], revision: Revision, role: Role | None) -> list[Json]:
    return [
        item
        for item in items
        if label(item, REVISION_LABEL) == revision.name and role in (None, label(item, ROLE_LABEL))
    ]
