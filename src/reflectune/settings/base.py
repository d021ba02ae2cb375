"""The base class of every group of settings."""

from pydantic import AfterValidator, BaseModel, ConfigDict


class Settings(BaseModel):
    """Typed, immutable settings that refuse an unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def requires_placeholders(*names: str) -> AfterValidator:
    """Require a template to hold these placeholders: `Annotated[str, requires_placeholders("question")]`."""

    def check(template: str) -> str:
        for name in names:
            if f"{{{name}}}" not in template:
                raise ValueError(f"must hold {{{name}}}")
        return template

    return AfterValidator(check)
