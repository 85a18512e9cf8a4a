"""Each API key's limits on requests and tokens a minute."""

import math
from collections import defaultdict
from dataclasses import dataclass

from chiasm_gateway.http.errors import RateLimitError


@dataclass
class _Spent:
    amount: float = 0
    at: float = 0


class Rate:
    """A key may spend a minute's allowance at once, and gets it back evenly. A request may overdraw it."""

    def __init__(self, per_minute: int | None, unit: str) -> None:
        self._per_minute = per_minute
        self._unit = unit
        self._spent: defaultdict[bytes, _Spent] = defaultdict(_Spent)

    def require_one(self, tenant: bytes, now: float) -> None:
        if self._per_minute and (excess := self.spend(tenant, 0, now) + 1 - self._per_minute) > 0:
            seconds = math.ceil(excess * 60 / self._per_minute)
            limit = f"{self._per_minute} {self._unit} a minute (--key-{self._unit}-per-minute)"
            raise RateLimitError(f"This key has reached its limit of {limit}. Try again in {seconds} s.", seconds)

    def spend(self, tenant: bytes, amount: int, now: float) -> float:
        """Returns what the key has yet to get back."""
        if not self._per_minute:
            return 0
        spent = self._spent[tenant]
        spent.amount, spent.at = max(0, spent.amount - (now - spent.at) * self._per_minute / 60) + amount, now
        return spent.amount
