"""Keeps a row that the database refuses to change from holding up the others in its batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from django.db import Error

from task_coordinator.db import database, errors

#: After this many refused rows of one method, the rest of that method's wait for the next batch.
_MOST_REFUSED = 20


class Settler:
    """Runs batches in transactions. Once one is refused, it halves them to find the cause."""

    def __init__(self, using: str) -> None:
        self._using = using
        #: Why a row of the last batch could not be settled, if one could not.
        self.refusal: Error | None = None
        self._is_halving = False

    def run(self, batch: Callable[[], int]) -> int:
        """`batch` reads its rows, and passes them to `settle`."""
        self._is_halving, self.refusal = self.refusal is not None, None
        try:
            with database(self._using).transaction():
                return batch()
        except Error as error:
            is_nested = database(self._using).connection.in_atomic_block  # The outer one halves.
            if self._is_halving or is_nested or errors.kind(error) is not errors.ErrorKind.REFUSAL:
                raise
            self.refusal = error
        return self.run(batch)

    def settle(self, rows: Sequence[Any], change: Callable[[Any], int]) -> int:
        """Each row has a `method`. `change` counts the rows that it could settle."""
        if not self._is_halving:
            return change(rows) if rows else 0
        by_method = defaultdict(list)
        for row in rows:
            by_method[row.method].append(row)
        return sum(self._settle_by_halves(of_method, change) for of_method in by_method.values())

    def _settle_by_halves(self, rows: list[Any], change: Callable[[Any], int]) -> int:
        settled, refused, parts = 0, 0, [rows]
        while parts and refused < _MOST_REFUSED:
            part = parts.pop()
            try:
                with database(self._using).transaction(savepoint=True):
                    settled += change(part)
            except Error as error:
                if errors.kind(error) is not errors.ErrorKind.REFUSAL:
                    raise
                if len(part) == 1:
                    self.refusal, refused = error, refused + 1
                else:
                    parts += [part[len(part) // 2 :], part[: len(part) // 2]]
        return settled
