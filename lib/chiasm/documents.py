"""Data that is stored or sent as JSON, with the camelCase keys of Kubernetes."""

import hashlib
import json
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

Json: TypeAlias = dict[str, Any]


class Document(BaseModel):
    """Written by Chiasm. Unknown keys are passed over, so that a newer release's can be read."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, protected_namespaces=())

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Declaration(Document):
    """Written by a user, whose every key must be understood."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def rules(messages: dict[str, str]) -> ConfigDict:
    """CEL rules for the API server, each with the message for an object that breaks it."""
    validations: Any = [{"rule": rule, "message": message} for rule, message in messages.items()]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")]))


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
