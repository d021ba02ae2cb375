"""Stable digests and seeds: the same on every machine and in every process."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Return 16 hexadecimal digits that identify JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def seed_of(*parts: object) -> int:
    """Return a 63-bit seed that depends on nothing but `parts`."""
    return int(digest(*parts), 16) >> 1
