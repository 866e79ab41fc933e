"""CSV that opens safely in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

# Where the list separator is a semicolon, Excel starts a new cell there too.
_FORMULA_START = re.compile(r"(^|;)(?=\s*[=+\-@]|[\t\r])")


def cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a quote in front. Numbers stay numbers."""
    return _FORMULA_START.sub(r"\1'", value) if isinstance(value, str) else value


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    # Excel reads UTF-8 only after a byte order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)
