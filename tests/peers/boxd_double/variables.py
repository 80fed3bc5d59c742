"""The org's variables and secrets, and what a machine sees of them."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from .rules import covers


@dataclass
class Variable:
    name: str
    value: str
    scope: str
    domains: list[str]
    placeholder: str = field(default_factory=lambda: f"bxds_{secrets.token_hex(16)}")

    def reaches(self, attached: Collection[str]) -> bool:
        return self.scope != "unattached" or self.name in attached

    def is_for(self, host: str) -> bool:
        return any(covers(domain, host) for domain in self.domains)

    def seen(self) -> str:
        return self.placeholder if self.domains else self.value


# By kind, name and scope.
type Variables = dict[tuple[str, str, str], Variable]
