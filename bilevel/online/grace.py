"""Which classes a model knows too little to judge. Without this, rejection can lock a class out for good."""

import numpy as np

from bilevel.arrays import Array

#: How much a contradicted row counts towards a class's absence, against 1 for any other row. It is small
#: so that a flood of poison is slow to open a class, and above 0 so that a stream whose labels all changed
#: is learned. See test_a_flood_does_not_open_a_known_class and test_labels_that_all_changed_are_learned.
_CONTRADICTED = 0.01


class Grace:
    """Exempts a class from rejection until it has `rows` points.

    A row that passes and is predicted correctly earns a point, and a row below the threshold costs two. A
    class that loses over a third of its rows would shrink further once they are rejected, so it stays exempt.

    The exemption comes back if the class is locked out: over some stretch, `rows` more of its rows were
    rejected than accepted, and the accepted ones fell well short of half its usual share of the stream.
    Poison alone therefore cannot open a class while honest rows of it keep coming, and cannot use up the
    exemption of one that has yet to come.

    Args:
        counts: The rows of each class that the model has learned from; NaN where that is not known.
    """

    def __init__(self, rows: int, counts: Array) -> None:
        self.rows = rows
        #: The points that each class still needs; 0 if it is not exempt.
        self.needed = np.where(counts < rows, rows, 0)
        self._accepted = np.nan_to_num(counts)
        # Running sums that never go below 0, so that each is the largest over any stretch that ends now.
        self._rejected = np.zeros(len(counts))
        self._missed = np.zeros(len(counts))

    def admit(self, columns: Array, probabilities: Array, limits: Array) -> Array:
        """Return which rows of a batch to learn from, and take note of it."""
        n, n_classes = probabilities.shape
        own = probabilities[np.arange(n), columns]
        passed = own >= limits[columns]
        admitted = passed.copy()
        for column in np.flatnonzero(self.needed):
            # Only a class's even share of the batch is let through, the most plausible rows first.
            waiting = np.flatnonzero((columns == column) & ~passed)
            admitted[waiting[np.argsort(-own[waiting], kind="stable")[: -(-n // n_classes)]]] = True

        def by_class(mask: Array) -> Array:
            return np.bincount(columns[mask], minlength=n_classes)

        best, passes, failures = probabilities.max(axis=1), by_class(passed), by_class(~passed)
        ordinary = np.where(passed | (best < limits[columns]), 1.0, _CONTRADICTED).sum()
        self._accepted += passes
        shares = self._accepted / max(self._accepted.sum(), 1.0)
        self._missed = np.maximum(self._missed + shares * ordinary - 2 * passes, 0)
        self._rejected = np.maximum(self._rejected + by_class(~admitted) - passes, 0)
        is_absent = (self._missed >= self.rows) | (self._accepted < self.rows)
        locked_out = is_absent & (self._rejected >= self.rows)
        needed = np.clip(self.needed + 2 * failures - by_class(passed & (own == best)), 0, self.rows)
        self.needed = np.where(locked_out, self.rows, needed * (self.needed > 0))
        self._missed[locked_out] = self._rejected[locked_out] = 0
        return admitted
