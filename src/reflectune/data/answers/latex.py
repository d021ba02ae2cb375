"""The value of a LaTeX expression, from math-verify. Importing it takes seconds, so plain numbers never come here."""

import logging
import threading
from decimal import Decimal
from functools import lru_cache

# math-verify's own time-out is a signal, which works only in the main thread. These limits bound the time instead.
_LONGEST, _MOST_BRACKETS, _LARGEST_EXPONENT = 80, 10, 400
_PARSER = threading.Lock()


@lru_cache(maxsize=4096)
def latex_value(expression: str) -> Decimal | None:
    """Return the real number that an expression of numbers stands for, or None."""
    if len(expression) > _LONGEST or sum(map(expression.count, "({[")) > _MOST_BRACKETS or expression.count("^") > 3:
        return None
    import sympy
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that the time-out is off
    with _PARSER:
        found = parse(f"${expression}$", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
    if not found or not isinstance(found[0], sympy.Expr) or found[0].free_symbols:
        return None
    try:
        for part in sympy.postorder_traversal(found[0]):
            if part.is_Pow and abs(part.exp.evalf()) > _LARGEST_EXPONENT:
                return None
        value = found[0].evalf(15 if found[0].has(sympy.Float) else 50)  # a decimal is parsed as a double
        return Decimal(str(value)) if value.is_Number and abs(value) < 10**_LARGEST_EXPONENT else None
    except (TypeError, ValueError, ArithmeticError):  # as after a division by zero
        return None
