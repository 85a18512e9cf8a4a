"""The names and labels of a model's children. A resource's name may be too long for them, or have dots."""

import re
from dataclasses import dataclass
from functools import cached_property

from chiasm.cluster.objects import MANAGER, MANAGER_LABEL, MODEL_LABEL, REVISION_LABEL, ROLE_LABEL
from chiasm.documents import short_digest

APPROVE_ANNOTATION = "chiasm.dev/approve"
CLIENT_LABEL = "chiasm.dev/client"
REVISION_LENGTH = 10

_LONGEST_LABEL = 63
_LONGEST_STEM = _LONGEST_LABEL - REVISION_LENGTH - len("--encoder")


@dataclass(frozen=True)
class Names:
    resource: str

    @cached_property
    def label(self) -> str:
        is_short = len(self.resource) <= _LONGEST_LABEL
        return self.resource if is_short else self._with_digest(self.resource, _LONGEST_LABEL)

    @cached_property
    def stem(self) -> str:
        """Begins every child's name. A Service's must begin with a letter."""
        plain = re.sub("^(?=[0-9])", "m", self.resource.replace(".", "-"))
        return (
            plain if plain == self.resource and len(plain) <= _LONGEST_STEM else self._with_digest(plain, _LONGEST_STEM)
        )

    def child(self, *parts: str) -> str:
        return "-".join([self.stem, *parts])

    def selector(self, revision: str = "", role: str = "") -> dict[str, str]:
        labels = {MODEL_LABEL: self.label, REVISION_LABEL: revision, ROLE_LABEL: role}
        return {name: value for name, value in labels.items() if value}

    def labels(self, revision: str = "", role: str = "") -> dict[str, str]:
        return {MANAGER_LABEL: MANAGER, **self.selector(revision, role)}

    def _with_digest(self, text: str, most: int) -> str:
        return f"{text[: most - 9].rstrip('-.')}-{short_digest(self.resource)[:8]}"
