"""Prints the CustomResourceDefinition, or with `--reference` its page of the docs."""

import sys
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel

from chiasm.cluster.objects import MODEL_DEPLOYMENT
from chiasm.cluster.status import Status
from chiasm.documents import Json
from chiasm_operator.api.spec import Spec

_COLUMNS = [  # name, path, type, and 1 for `-o wide` only
    ("Ready", '.status.conditions[?(@.type=="Ready")].status', "string", 0),
    ("State", '.status.conditions[?(@.type=="Ready")].reason', "string", 0),
    ("Rollout", '.status.conditions[?(@.type=="UpToDate")].reason', "string", 0),
    ("Decoders", ".status.decoder.ready", "integer", 0),
    ("Encoders", ".status.encoder.ready", "integer", 0),
    ("Revision", ".status.active.name", "string", 0),
    ("Candidate", ".status.candidate.name", "string", 1),
    ("Source", ".spec.model.source", "string", 1),
    ("Age", ".metadata.creationTimestamp", "date", 0),
]
_INTRODUCTION = """# ModelDeployment

`make docs` writes this page and the CRD from one declaration. Only `spec.model.source` is required.
[Kubernetes](kubernetes.md) shows the resource in use.
"""


def definition() -> Json:
    group, version = MODEL_DEPLOYMENT.api_version.split("/")
    kind, plural = MODEL_DEPLOYMENT.name, MODEL_DEPLOYMENT.plural
    schema = {
        "type": "object",
        "description": "A model that Chiasm serves.",
        "required": ["spec"],
        "properties": {
            "spec": {"description": "What to serve, and how.", **_schema(Spec, with_defaults=True)},
            "status": {"description": "What the operator has made of it.", **_schema(Status, with_defaults=False)},
        },
    }
    scale = {
        "specReplicasPath": ".spec.decoder.replicas",
        "statusReplicasPath": ".status.decoder.replicas",
        "labelSelectorPath": ".status.decoder.selector",
    }
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            dict(zip(("name", "jsonPath", "type", "priority"), column, strict=True)) for column in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": ["mdl"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [served]},
    }


def manifest() -> str:
    return "# Written by `make docs`.\n" + yaml.safe_dump(definition(), sort_keys=False, width=120)


def reference() -> str:
    sections = [_INTRODUCTION]
    for name, schema in definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"].items():
        rows = "".join(_rows(schema, "", {}))
        sections.append(f"## {name}\n\n| Field | Meaning |\n|---|---|\n{rows}")
    return "\n".join(sections)


def _schema(model: type[BaseModel], *, with_defaults: bool) -> Json:
    """From pydantic's JSON Schema to the structural subset that Kubernetes takes."""
    whole = model.model_json_schema()
    definitions = whole.pop("$defs")

    def convert(given: Json) -> Json:
        node = dict(given)
        choices = [choice for choice in node.pop("anyOf", []) if choice != {"type": "null"}]
        node = {key: value for choice in choices for key, value in choice.items()} | node
        if len(choices) > 1:
            del node["type"], node["maxLength"]
            node |= {"x-kubernetes-int-or-string": True}
        node = definitions.get(node.pop("$ref", "").rpartition("/")[2], {}) | node
        del_keys = [key for key in ("title", "additionalProperties") if not isinstance(node.get(key), dict)]
        if node.get("additionalProperties") is True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        default: Any = node.pop("default", None)
        node = {key: value for key, value in node.items() if key not in del_keys}
        if "exclusiveMinimum" in node:
            node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
        if node.pop("x-always", False):
            node["default"] = {}
        elif with_defaults and isinstance(default, str | int | float):
            node["default"] = default
        node |= {key: convert(node[key]) for key in ("items", "additionalProperties") if key in node}
        if "properties" in node:
            node["properties"] = {name: convert(field) for name, field in node.pop("properties").items()}
        return node

    converted = convert(whole)
    converted.pop("description", None)
    return converted


def _rows(schema: Json, prefix: str, seen: dict[str, str]) -> Iterator[str]:
    """`seen` has the first path of each shape, which is not spelled out again."""
    for name, field in schema["properties"].items():
        inner = field.get("items", field)
        path, meaning = prefix + name, field["description"]
        if "enum" in field and "One of" not in meaning:
            meaning += f" One of {', '.join(field['enum'])}."
        if field.get("default", {}) != {}:
            meaning += f" Default: {field['default']}.".replace("False", "false")
        first = seen.setdefault(str(inner["properties"]), path) if "properties" in inner else None
        yield f"| `{path}` | {meaning}{f' With the fields of `{first}`.' if first not in (None, path) else ''} |\n"
        if first == path:
            yield from _rows(inner, f"{path}{'' if inner is field else '[]'}.", seen)


if __name__ == "__main__":
    print(reference() if "--reference" in sys.argv else manifest(), end="")
