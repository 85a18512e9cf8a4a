"""A ModelDeployment's status. It is all that the operator remembers, and all that the gateway is told.

Stored objects must open in every later release: add fields with defaults, and never rename or retype one.
"""

from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from chiasm.checks.verdict import Finding
from chiasm.documents import Document

Role: TypeAlias = Literal["decoder", "encoder"]
ROLES: tuple[Role, Role] = ("decoder", "encoder")


class Description(Document):
    max_model_len: int = Field(description="The most tokens in a prompt and its answer.")
    media_limits: dict[str, int] = Field(default={}, description="The most items of each kind in a request.")
    reasoning_parser: str | None = Field(default=None, description="How reasoning is marked.")
    tool_call_parser: str | None = Field(default=None, description="How tool calls are written.")
    dtype: str = Field(default="", description="The decoder's precision.")
    system_fingerprint: str = Field(default="", description="As in the replies.")


class Revision(Document):
    name: str = Field(description="The value of its chiasm.dev/revision label.")
    number: int = Field(description="Counts from 1.")
    phase: str = Field(description="Queued, Recording, Starting, Checking, Held, RolledBack, Active or Draining.")
    since: datetime = Field(description="When it entered that phase. Checking counts from Starting.")
    spec_digest: str = Field(description="Of the images, and of the parts of the spec that decide its pods.")
    source: str = Field(description="The model's source.")
    ref: str | None = Field(default=None, description="The branch, tag or commit that was asked for.")
    commit: str | None = Field(default=None, description="The commit that it is pinned to.")
    image: str = Field(description="The decoder's image.")
    served_names: list[str] = Field(min_length=1, description="The names that it answers to.")
    takes_media: bool | None = Field(default=None, description="Whether it needs an encoder, once that is known.")
    colocated: bool = Field(default=False, description="Whether its encoder runs in the decoder's container.")
    holds_requests: bool = Field(default=False, description="Whether the gateway waits for it when it has no pod.")
    description: Description | None = Field(default=None, description="What its decoder said of itself.")
    judged_by: str | None = Field(default=None, description="A digest of a candidate's rollout settings and approval.")
    findings: list[Finding] = Field(default=[], description="Why it was held or rolled back.")

    @property
    def has_own_encoders(self) -> bool:
        return bool(self.takes_media) and not self.colocated

    @property
    def roles(self) -> tuple[Role, ...]:
        """Those that have a Deployment."""
        return ROLES if self.has_own_encoders else ROLES[:1]


class Replicas(Document):
    desired: int = Field(default=0, description="How many the active revision should have.")
    replicas: int = Field(default=0, description="How many it has.")
    ready: int = Field(default=0, description="How many of those are ready.")
    requested: int | None = Field(default=None, description="The spec's replicas when last read.")
    deployment: str | None = Field(default=None, description="The active revision's Deployment.")
    selector: str | None = Field(default=None, description="Selects its pods.")
    address: str | None = Field(default=None, description="The gRPC Service, which follows the active revision.")


class Condition(Document):
    type: str = Field(description="Ready, UpToDate or Degraded.")
    status: str = Field(description="True or False.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, in full.")
    observed_generation: int = Field(description="The generation that it describes.")
    last_transition_time: datetime = Field(description="When its status last changed.")


_BY_TYPE = Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]})


class Status(Document):
    observed_generation: int = Field(default=0, description="The generation that the operator last acted on.")
    conditions: Annotated[list[Condition], _BY_TYPE] = Field(default=[], description="How the model is, and why.")
    active: Revision | None = Field(default=None, description="The revision that gets the traffic.")
    candidate: Revision | None = Field(default=None, description="The revision that is to replace it.")
    draining: list[Revision] = Field(default=[], description="Revisions that are finishing their requests.")
    revision_count: int = Field(default=0, description="How many revisions there have been.")
    rolling: bool = Field(default=False, description="Whether it counts against the operator's limit on rollouts.")
    decoder: Replicas = Field(default_factory=Replicas, description="The decoders.")
    encoder: Replicas = Field(default_factory=Replicas, description="The encoders.")

    @property
    def revisions(self) -> list[Revision]:
        """Those that may get requests."""
        return [revision for revision in (self.active, self.candidate) if revision]

    def of(self, role: Role) -> Replicas:
        return self.decoder if role == "decoder" else self.encoder

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)
