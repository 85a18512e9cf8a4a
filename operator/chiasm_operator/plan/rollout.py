"""Moves a candidate revision through its phases.

    Queued → Recording → Starting → Checking → Active → Draining
                            ↓           ↓
                  RolledBack (Recreate), or else Held

Each step reads only what is stored, so an operator that starts afresh carries on from the same place.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from chiasm.checks.results import Result
from chiasm.checks.verdict import Finding, judge
from chiasm.cluster import objects
from chiasm.cluster.status import Description, Revision, Role, Status
from chiasm.documents import short_digest
from chiasm.settings import DECODER_PORT
from chiasm_operator.api.names import APPROVE_ANNOTATION, REVISION_LENGTH
from chiasm_operator.plan.observed import Observed
from chiasm_operator.plan.pod_diagnosis import UNSCHEDULABLE, Cause
from chiasm_operator.plan.pod_template import images
from chiasm_operator.plan.replicas import is_external
from chiasm_operator.plan.tasks import Describe, Errand, Examine, Failure, LookUp, Outcome, Pin

QUEUED, RECORDING, STARTING, CHECKING = "Queued", "Recording", "Starting", "Checking"
HELD, ROLLED_BACK, ACTIVE, DRAINING = "Held", "RolledBack", "Active", "Draining"
CURRENT = "Current"


class Event(NamedTuple):
    reason: str
    message: str
    is_warning: bool = False


class Rollout:
    """Changes `status` in place. `state` is then the UpToDate condition's cause."""

    def __init__(self, observed: Observed, status: Status) -> None:
        self.errands: list[Errand] = []
        self.events: list[Event] = []
        self.new_results: list[tuple[Revision, Mapping[str, Result]]] = []
        self._seen = observed
        self._status = status
        self._policy = observed.spec.rollout
        self._approval = observed.resource["metadata"].get("annotations", {}).get(APPROVE_ANNOTATION)

    def advance(self, wanted: Mapping[Role, int]) -> Cause:
        """`wanted` has the replicas that the model should have."""
        seen, status = self._seen, self._status
        status.draining = [each for each in status.draining if self._is_still_there(each)]
        if status.candidate and status.candidate.spec_digest != seen.spec_digest:
            self.events.append(Event("Abandoned", f"Revision {status.candidate.name} no longer matches the spec."))
            self._retire(status.candidate)
            status.candidate = None
        if status.candidate and status.candidate.judged_by != self._terms(status.candidate):
            self._begin_attempt(status.candidate)
        obstacle = None
        if not status.candidate and not (status.active and status.active.spec_digest == seen.spec_digest):
            obstacle = self._propose()
        recording_failure = self._examine(status.active, {}) if status.active and not self.replaces_active else None

        while obstacle is None and (candidate := status.candidate):
            obstacle = self._step(candidate, wanted, recording_failure)
        status.rolling = self._counts_as_rolling(obstacle)
        return obstacle or Cause(CURRENT, f"Revision {status.active and status.active.name} matches the spec.")

    @property
    def replaces_active(self) -> bool:
        """Whether the active revision must give up its pods now."""
        candidate = self._status.candidate
        return self._recreates and candidate is not None and candidate.phase in (STARTING, CHECKING)

    @property
    def _recreates(self) -> bool:
        return self._policy.strategy == "Recreate" and self._status.active is not None

    @property
    def _has_turn(self) -> bool:
        return not self._status.active or self._status.rolling or self._seen.may_roll

    def _terms(self, candidate: Revision) -> str:
        return short_digest([self._policy.model_dump(exclude_defaults=True), self._approval == candidate.name])

    def _begin_attempt(self, candidate: Revision) -> None:
        """The results of an earlier attempt no longer count."""
        candidate.judged_by, candidate.findings = self._terms(candidate), []
        self._enter(candidate, QUEUED)

    def _propose(self) -> Cause | None:
        seen, status, model = self._seen, self._status, self._seen.spec.model
        served_names = seen.spec.served_names or [seen.names.resource]
        for name in filter(seen.taken_names.__contains__, served_names):
            return Cause("NameTaken", f"The served name {name!r} is taken by {seen.taken_names[name]}.")
        number = status.revision_count + 1
        name = short_digest([seen.resource["metadata"]["uid"], number, seen.spec_digest])[:REVISION_LENGTH]
        pin: Outcome | None = Pin(model.revision)
        if model.hub_name and not re.fullmatch("[0-9a-f]{40}", model.revision or ""):
            pin = self._ask(LookUp(name, seen.resource["metadata"]["namespace"], seen.spec))
        if isinstance(pin, Failure):
            return Cause("LookUpFailed", pin.message)
        if not isinstance(pin, Pin):
            return Cause("LookingUp", f"The commit of {model.source} is being looked up.")
        status.revision_count = number
        status.candidate = Revision(
            name=name,
            number=number,
            phase=QUEUED,
            since=seen.now,
            spec_digest=seen.spec_digest,
            source=model.source,
            ref=model.revision,
            commit=pin.commit,
            image=images(seen.spec, seen.settings)["decoder"],
            served_names=served_names,
            takes_media=self._guess_media() if pin.takes_media is None else pin.takes_media,
            colocated=seen.spec.colocates,
        )
        self._begin_attempt(status.candidate)
        at = f" at commit {pin.commit}" if pin.commit else ""
        self.events.append(Event("Created", f"Revision {name} is {model.source}{at}, on {status.candidate.image}."))
        return None

    def _guess_media(self) -> bool | None:
        """With no guess, the encoder starts once the decoder has said that it needs one."""
        spec, active = self._seen.spec, self._status.active
        if spec.media_limits == {"image": 0, "video": 0}:
            return False
        return True if spec.encoder or (active and active.source == spec.model.source and active.takes_media) else None

    def _step(self, candidate: Revision, wanted: Mapping[Role, int], recording_failure: Failure | None) -> Cause | None:
        """What keeps the candidate in its phase, or None if it has moved on."""
        if candidate.phase in (HELD, ROLLED_BACK):
            return self._explain_stop(candidate)
        if candidate.phase == QUEUED:
            return self._leave_queue(candidate)
        if candidate.phase == RECORDING:
            return self._record(candidate, wanted, recording_failure)
        return self._start(candidate, wanted) if candidate.phase == STARTING else self._check(candidate)

    def _leave_queue(self, candidate: Revision) -> Cause | None:
        decoder = self._seen.spec.decoder
        if not decoder.replicas and not decoder.autoscaling:
            return Cause("Stopped", f"Revision {candidate.name} does not start while decoder.replicas is 0.")
        if not self._has_turn:
            return Cause(QUEUED, f"Revision {candidate.name} waits for other models' rollouts to end.")
        self._enter(candidate, RECORDING)
        return None

    def _record(self, candidate: Revision, wanted: Mapping[Role, int], failure: Failure | None) -> Cause | None:
        """An active revision that cannot answer is not waited for. Its missing results then hold the candidate."""
        seen, active = self._seen, self._status.active
        if active and self._unrecorded(candidate) and self._approval != candidate.name:
            stays_asleep = any(is_external(seen.spec, role) and not wanted[role] for role in active.roles)
            if not (stays_asleep or seen.problem(active, patient=True) or self._is_late(candidate)):
                if failure:
                    return Cause("CheckError", f"Revision {active.name} cannot be checked: {failure.message}")
                return Cause(RECORDING, f"The answers of revision {active.name} are being recorded.")
        self._enter(candidate, STARTING if self._has_turn else QUEUED)
        return None

    def _start(self, candidate: Revision, wanted: Mapping[Role, int]) -> Cause | None:
        seen, active = self._seen, self._status.active
        failure = None if candidate.description else self._describe(candidate)
        # As many as serve now, so that the switch loses no capacity.
        has_capacity = all(
            seen.ready(candidate, role) >= max(1, min(wanted[role], seen.ready(active, role) if active else 0))
            for role in candidate.roles
        )
        if candidate.description and has_capacity:
            candidate.phase = CHECKING  # one deadline covers both phases
            return None
        if problem := seen.problem(candidate, patient=True) or seen.problem(candidate):
            return self._stall(candidate, problem)
        if failure:
            return self._stall(candidate, Cause("CheckError", failure.message))
        if self._is_late(candidate):
            limit = self._policy.progress_deadline_seconds
            return self._stall(candidate, Cause("DeadlineExceeded", f"It is not ready after {limit} seconds."))
        return Cause(STARTING, f"Revision {candidate.name} is starting.")

    def _check(self, candidate: Revision) -> Cause | None:
        seen, baseline = self._seen, self._baseline(candidate)
        if not seen.can_answer(candidate):
            candidate.phase = STARTING
            return None
        results, is_approved = seen.results(candidate), self._approval == candidate.name
        if not results.keys() >= seen.check_keys:
            if not (problem := self._run_checks(candidate, baseline or {})):
                return Cause(CHECKING, f"Revision {candidate.name} is being checked.")
            if not is_approved:
                return self._stall(candidate, problem)
            self._promote(candidate, "was approved")
            return None
        findings = [
            Finding(check=check.name, problem="The active revision could not be asked, so there is nothing to compare.")
            if baseline is not None and check.key not in baseline
            else judge(check, results[check.key], (baseline or {}).get(check.key), self._policy.tolerance)
            for check in seen.checks
        ]
        if any(findings) and not is_approved:
            self._stop(candidate, list(filter(None, findings)))
        else:
            self._promote(candidate, "was approved" if any(findings) else "passed its checks")
        return None

    def _run_checks(self, candidate: Revision, baseline: Mapping[str, Result]) -> Cause | None:
        """Returns what keeps them from ending."""
        if failure := self._examine(candidate, baseline):
            return Cause("CheckError", f"The checks cannot run: {failure.message}")
        if refusal := self._seen.refusals.get(candidate.name):
            return Cause("Rejected", refusal)
        return Cause("DeadlineExceeded", "The checks have not ended.") if self._is_late(candidate) else None

    def _stall(self, candidate: Revision, problem: Cause) -> Cause | None:
        """Beside an active revision it can wait for a remedy. In place of one, it must soon give way."""
        lasting = self._seen.problem(candidate, patient=True)
        if self._recreates and (self._is_late(candidate) or (lasting and lasting.reason != UNSCHEDULABLE)):
            self._stop(candidate, [Finding(check="start-up", problem=problem.message)])
            return None
        return Cause(problem.reason, f"Revision {candidate.name}: {problem.message}")

    def _stop(self, candidate: Revision, findings: list[Finding]) -> None:
        candidate.findings = findings
        self._enter(candidate, ROLLED_BACK if self._recreates else HELD)

    def _explain_stop(self, candidate: Revision) -> Cause:
        first, resource = candidate.findings[0], self._seen.resource["metadata"]
        more = f" {len(candidate.findings) - 1} more failed." if len(candidate.findings) > 1 else ""
        approve = f"kubectl -n {resource['namespace']} annotate --overwrite modeldeployment {resource['name']}"
        return Cause(
            candidate.phase,
            f"Revision {candidate.name} failed the check {first.check}: {first.problem}{more} Change the spec back, "
            f"or go ahead with: {approve} {APPROVE_ANNOTATION}={candidate.name}",
        )

    def _promote(self, candidate: Revision, why: str) -> None:
        if not self._has_turn:  # it gave its turn up while it was stuck
            self._enter(candidate, QUEUED)
            return
        if self._status.active:
            self._retire(self._status.active)
        candidate.judged_by = None
        self._enter(candidate, ACTIVE)
        self._status.active, self._status.candidate = candidate, None
        self.events.append(Event("Promoted", f"Revision {candidate.name} {why}, and gets the traffic."))

    def _retire(self, revision: Revision) -> None:
        self._enter(revision, DRAINING)
        revision.findings = []
        self._status.draining.append(revision)

    def _is_still_there(self, revision: Revision) -> bool:
        if self._seen.pods_of(revision) or self._seen.children_of(revision):
            return True
        self.events.append(Event("Drained", f"Revision {revision.name} is gone."))
        return False

    def _counts_as_rolling(self, obstacle: Cause | None) -> bool:
        """A candidate that is stuck gives up its turn, unless it has stopped the active revision."""
        seen, status = self._seen, self._status
        is_moving = obstacle is not None and obstacle.reason in (RECORDING, STARTING, CHECKING) and self._has_turn
        is_draining = any(map(seen.pods_of, status.draining))
        return bool(status.active) and (is_moving or self.replaces_active or (is_draining and status.rolling))

    def _describe(self, candidate: Revision) -> Failure | None:
        addresses = (objects.ready_address(pod, DECODER_PORT) for pod in self._seen.pods_of(candidate, "decoder"))
        address = min(filter(None, addresses), default=None)
        outcome = self._ask(Describe(candidate.name, address)) if address else None
        if isinstance(outcome, Description):
            candidate.description, candidate.takes_media = outcome, bool(outcome.media_limits)
            if self._seen.spec.encoder and not candidate.takes_media:
                self.events.append(Event("NoEncoder", "The model takes no media, so encoder has no effect.", True))
        return outcome if isinstance(outcome, Failure) else None

    def _examine(self, revision: Revision, baseline: Mapping[str, Result]) -> Failure | None:
        """Runs the checks that it has no results for, if it is awake."""
        recorded = self._seen.results(revision)
        missing = {check.key: check for check in self._seen.checks if check.key not in recorded}
        if not missing or not self._seen.can_answer(revision):
            return None
        model, checks = revision.served_names[0], list(missing.values())
        errand = Examine(revision.name, revision.judged_by, model, tuple(missing), checks, baseline)
        if isinstance(outcome := self._ask(errand), dict):
            self.new_results.append((revision, outcome))
        return outcome if isinstance(outcome, Failure) else None

    def _baseline(self, candidate: Revision) -> dict[str, Result] | None:
        """None if the user has chosen another model, whose answers are meant to differ."""
        active = self._status.active
        if not active or active.source != candidate.source:
            return None
        is_other_version = (active.ref or "main") != (candidate.ref or "main") and active.commit != candidate.commit
        return None if is_other_version else self._seen.results(active)

    def _unrecorded(self, candidate: Revision) -> bool:
        baseline = self._baseline(candidate)
        return baseline is not None and not baseline.keys() >= self._seen.check_keys

    def _is_late(self, candidate: Revision) -> bool:
        return self._seen.seconds_since(candidate.since) > self._policy.progress_deadline_seconds

    def _ask(self, errand: Errand) -> Outcome | None:
        self.errands.append(errand)
        return self._seen.outcomes.get(errand)

    def _enter(self, revision: Revision, phase: str) -> None:
        revision.phase, revision.since = phase, self._seen.now
