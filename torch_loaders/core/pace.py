"""How many rows to handle at once, when little is known of their size or cost until they are made."""

from __future__ import annotations

import math

READ_BYTES = 1 << 20

ROWS_AT_ONCE = 64  # for a user's function that takes rows one by one


class Pacer:
    """Sizes reads: from one row, so that a peek does little, up to `most` rows or about a megabyte.

    With `seconds`, a read also takes about that long at most, but is not made smaller than `least` rows for that.
    """

    def __init__(self, most: int, seconds: float = math.inf, least: int = 1, growth: int = 2, first: int = 1) -> None:
        self.most, self.seconds, self.least, self.growth = most, seconds, least, growth
        self.rows = first

    def note(self, rows: int, nbytes: int, seconds: float = 0.0) -> None:
        """Size the next read from what `rows` rows took."""
        in_time = max(rows * self.seconds / max(seconds, 1e-9), self.least) if rows else math.inf
        in_memory = READ_BYTES * rows / nbytes if rows and nbytes else math.inf
        self.rows = max(int(min(self.growth * self.rows, self.most, in_time, in_memory)), 1)
