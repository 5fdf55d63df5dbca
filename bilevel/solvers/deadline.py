"""A time at which a numerical routine must give up."""

import math
import time
from typing import NamedTuple

from bilevel.errors import SolverError


class Deadline(NamedTuple):
    """A reading of `time.monotonic`."""

    at: float

    @classmethod
    def after(cls, seconds: float | None) -> "Deadline":
        """Return the deadline that is `seconds` from now; None is never."""
        return NEVER if seconds is None else cls(time.monotonic() + seconds)

    def check(self) -> None:
        """Raise a `SolverError` if it has passed."""
        if time.monotonic() > self.at:
            raise SolverError("The time limit ran out during a fit.")


NEVER = Deadline(math.inf)
