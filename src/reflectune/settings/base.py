"""The base class of every group of settings, and prompt templates."""

import re

from pydantic import AfterValidator, BaseModel, ConfigDict


class Settings(BaseModel):
    """Typed, immutable settings that refuse an unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def fill(template: str, **values: object) -> str:
    """Replace each `{name}` in one pass, so that braces in the values, and any others in the template, stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), template)


def holding(*names: str) -> AfterValidator:
    """Require a template to hold these placeholders: `Annotated[str, holding("question")]`."""

    def check(template: str) -> str:
        for name in names:
            if f"{{{name}}}" not in template:
                raise ValueError(f"must hold {{{name}}}")
        return template

    return AfterValidator(check)
