"""OpenTriviaQA's text files: blocks of a `#Q` question, a `^` line with the right answer, and lettered choices."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from reflectune.data.files import limits
from reflectune.data.files.tables import text_lines
from reflectune.data.files.text import Record, open_text, shown
from reflectune.errors import UserError

logger = logging.getLogger(__name__)


def has_blocks(path: Path) -> bool:
    """Tell whether a file has this layout. The dataset's own files have no suffix."""
    if path.suffix.lower() not in (".txt", ""):
        return False
    with open_text(path) as file:
        start = file.read(10_000)
    return all(re.search(rf"(?m)^[ \t]*{mark}\s", start) for mark in ("#Q", r"\^"))


def read_blocks(path: Path) -> Iterator[Record]:
    """Yield a row of `question`, `choices` and `answer` for each block."""
    where, block, size = "", list[str](), 0
    for number, line in enumerate((line.strip("\ufeff").strip() for line in text_lines(path)), 1):
        if line.split(maxsplit=1)[:1] == ["#Q"]:
            if block:
                yield _row(where, block)
            where, block, size = f"{path}, line {number}", [line[2:].strip()], 0
        elif line and block:
            block.append(line)
            if (size := size + len(line)) > limits.RECORD_CHARS:
                raise limits.too_long(where)
        elif line:
            logger.warning("%s, line %d stands above the first question and is not read: %s", path, number, shown(line))
    if block:
        yield _row(where, block)


def _row(where: str, block: list[str]) -> Record:
    split = next((index for index, line in enumerate(block) if index and line.startswith("^")), None)
    if split is None:
        raise UserError(f"{where}: the question has no line that starts with ^; add one with the right answer")
    answer, choices = block[split][1:].strip(), dict[str, str]()
    for line in block[split + 1 :]:
        letter = chr(ord("A") + len(choices))
        if not (choice := re.fullmatch(rf"{re.escape(letter)}[.)]?\s+(.+)", line)):
            raise UserError(f"{where}: {shown(line)} stands where choice {letter} or the next #Q should; correct it")
        choices[letter] = choice[1]
    # The answer is a choice's text, even where it looks like a letter.
    right = [letter for letter, text in choices.items() if text == answer]
    right = right or [
        letter for letter, text in choices.items() if text.casefold().split() == answer.casefold().split()
    ]
    if choices and not right:
        raise UserError(f"{where}: the answer {shown(answer)} is the text of no choice; correct one of them")
    return Record(where, {"question": "\n".join(block[:split]), "choices": choices, "answer": right or answer})
