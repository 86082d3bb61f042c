"""Which rows a batch has, and which are done. It is a temporary database, so memory stays flat."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tailcut.core.errors import InputError
from tailcut.tools.batch.rows import BadRow, Row, read_rows


class Index:
    """Making one reads the whole file once."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is read twice, so it must be a plain file")
        self._path = path
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE rows (custom_id TEXT PRIMARY KEY, id TEXT, line INT, done INT)")
        self.rows = 0
        first_bad = None
        for row in read_rows(path):
            self.rows += 1
            if isinstance(row, Row):
                values = str(row.custom_id), row.id, row.line
                self._db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, 0)", values)
            else:
                first_bad = first_bad or row
        if not self.rows:
            raise InputError(f"{path} is empty")
        if first_bad and not self._db.total_changes:
            raise InputError(
                f"{path} has no usable row (line {first_bad.line}: {first_bad.problem}). "
                "Each line must be a JSON object with custom_id, url and body"
            )

    def mark_done(self, custom_id: object, row_id: str) -> bool:
        """False unless the batch has that very request, and it was not yet done."""
        update = "UPDATE rows SET done = 1 WHERE custom_id = ? AND id = ? AND NOT done"
        return bool(self._db.execute(update, (str(custom_id), row_id)).rowcount)

    def left(self) -> Iterator[Row | BadRow]:
        """The rows that are not done, in order."""
        for row in read_rows(self._path):
            if isinstance(row, BadRow):
                yield row
                continue
            select = "SELECT line, done FROM rows WHERE custom_id = ?"
            line, done = self._db.execute(select, (str(row.custom_id),)).fetchone() or (None, False)
            if line is None or line > row.line:
                raise InputError(f"{self._path} has changed since this run began: run again")
            if line < row.line:
                # With no custom_id of its own, so that a join on that finds the answer and not this.
                problem = f"custom_id {str(row.custom_id)[:80]!r} is already used on line {line}"
                yield BadRow(row.line, None, "duplicate_custom_id", problem)
            elif not done:
                yield row

    def close(self) -> None:
        self._db.close()
