"""Prompt templates that keep text as text. Needs only the standard library."""

import re


def fill(template: str, **values: object) -> str:
    """Replace each `{name}` in one pass, so that braces in the values, and any others in the template, stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), template)
