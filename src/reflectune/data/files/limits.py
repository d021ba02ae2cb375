"""The limits on input, each well above what real data needs, so that a wrong file is refused before it fills memory."""

from reflectune.errors import UserError

RECORD_CHARS = 16_000_000  # a HotpotQA record has about 8,000
NESTING = 64  # StrategyQA's records, the deepest among the presets, have 6 levels
WORKBOOK_BYTES = 500_000_000  # unpacked
RECIPE_CHARS = 100_000  # the YAML parser is pure Python, and needs about a second for as much
EXPANDED_CHARS = 1_000_000  # of a recipe with every alias written out, where each value counts one more


def too_long(where: object) -> UserError:
    return UserError(f"{where}: a record is longer than the limit of {RECORD_CHARS:,} characters; shorten or split it")


def too_deep(where: object) -> UserError:
    return UserError(f"{where}: values are nested deeper than the limit of {NESTING} levels; flatten them")
