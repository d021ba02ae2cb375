"""The one exception that stands for a user's mistake."""


class UserError(Exception):
    """Something that the user can put right. Its message is one line that names the cause and the cure."""


def first_line(error: BaseException) -> str:
    """Return the opening line of a library's error, for quoting in a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
