"""Base classes and helpers for data that is stored or sent as JSON, with Kubernetes-style camelCase keys."""

import hashlib
import json
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

Json: TypeAlias = dict[str, Any]


class Document(BaseModel):
    """JSON that Chiasm writes. Unknown keys are ignored, so that a newer release's documents can be read."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, protected_namespaces=())

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Declaration(Document):
    """JSON that a user writes. Unknown keys are rejected."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def rules(messages: dict[str, str]) -> ConfigDict:
    """Returns a model config that adds CEL validation rules to the CRD. `messages` maps each rule to its error."""
    validations: Any = [{"rule": rule, "message": message} for rule, message in messages.items()]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


def first_problem(error: ValidationError) -> str:
    """Formats the first validation error as "path: message"."""
    first = error.errors()[0]
    path = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, [path, message]))


def short_digest(value: Any) -> str:
    """Returns 16 hex digits of the SHA-256 of a JSON value. The order of keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
