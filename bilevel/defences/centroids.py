"""Filters by a row's place relative to the class centroids μ (Steinhardt, Koh and Liang 2017).

Each class has its own threshold, so that it loses the same share of its rows.
"""

from abc import abstractmethod
from typing import Any

import cvxpy as cp
import numpy as np

from bilevel.arrays import Array
from bilevel.defences.base import Defence, groups_of, new_labels, threshold, training_data, without_worst
from bilevel.errors import InputError
from bilevel.followers.learners import TableModel


class CentroidFilter(Defence):
    """Removes the rows of each class that lie farthest from its centroid, by some measure."""

    def keep(self, model: TableModel) -> Array:
        groups, _, distances = self._survey(model)
        keep = np.ones(len(groups), dtype=bool)
        for group in np.unique(groups):
            own = groups == group
            keep[own] = without_worst(distances[own], round(self.share * own.sum()), groups[own])
        return keep

    def constraints(
        self, model: TableModel, X: cp.Expression, y: Any, *, inserted: int = 0
    ) -> list[cp.Constraint]:
        groups, centroids, distances = self._survey(model)
        is_old = np.arange(len(groups)) < len(groups) - inserted
        new_groups = groups_of(model, new_labels(model, X, y))
        radii = {
            group: threshold(
                distances[is_old & (groups == group)], round(self.share * np.sum(groups == group))
            )
            for group in np.unique(new_groups)
        }
        return self._within(X, new_groups, centroids, np.array([radii[group] for group in new_groups]))

    def fixed_region(self, model: TableModel, x: cp.Expression, label: Any) -> list[cp.Constraint]:
        """The radius is the distance of the class's farthest row that is kept."""
        groups, centroids, distances = self._survey(model)
        group = np.zeros(1, dtype=int) if model.classes is None else groups_of(model, model.encode([label]))
        radius = distances[(groups == group) & self.keep(model)].max(keepdims=True)
        return self._within(cp.vstack([x]), group, centroids, radius)

    def _survey(self, model: TableModel) -> tuple[Array, Array, Array]:
        """Return each row's class, the centroids, and each row's distance."""
        X, y, weights = training_data(model)
        groups = groups_of(model, y)
        count = 1 if model.classes is None else len(model.classes)
        centroids, distances = np.zeros((count, X.shape[1])), np.zeros(len(X))
        for group in range(count):
            if not (own := weights * (groups == group)).any():
                raise InputError("A class has no rows, so it has no centroid. Keep a row of every class.")
            centroids[group] = own @ X / own.sum()
        for group in range(count):
            distances[groups == group] = self._measure(
                X[groups == group] - centroids[group], group, centroids
            )
        return groups, centroids, distances

    @abstractmethod
    def _measure(self, offsets: Array, group: int, centroids: Array) -> Array:
        """Return the distance of rows of one class, given as x - μ."""

    @abstractmethod
    def _within(self, X: cp.Expression, groups: Array, centroids: Array, radii: Array) -> list[cp.Constraint]:
        """Say in cvxpy that each row's distance is at most its radius."""


class Distance(CentroidFilter):
    """The sphere filter: removes the rows with the largest ‖x - μ_y‖. A regression has one centroid."""

    def _measure(self, offsets: Array, group: int, centroids: Array) -> Array:
        return np.asarray(np.linalg.norm(offsets, axis=1))

    def _within(self, X: cp.Expression, groups: Array, centroids: Array, radii: Array) -> list[cp.Constraint]:
        return [cp.norm(X - centroids[groups], axis=1) <= radii]


class Slab(CentroidFilter):
    """Removes the rows with the largest |(x - μ_y)·u|, where the unit vector u points to another centroid.

    With more than two classes, a row's distance is the largest over the others.
    """

    def _measure(self, offsets: Array, group: int, centroids: Array) -> Array:
        return np.asarray(np.abs(offsets @ _directions(group, centroids)).max(axis=1))

    def _within(self, X: cp.Expression, groups: Array, centroids: Array, radii: Array) -> list[cp.Constraint]:
        limits = []
        for group in np.unique(groups):
            rows, directions = np.flatnonzero(groups == group), _directions(group, centroids)
            along = X[rows] @ directions - np.tile(centroids[group] @ directions, (len(rows), 1))
            limits += [along <= radii[rows[0]], along >= -radii[rows[0]]]
        return limits


def _directions(group: int, centroids: Array) -> Array:
    if len(centroids) == 1:
        raise InputError("A slab lies between classes, and a regression has none. Use Distance or Trim.")
    towards = (np.delete(centroids, group, axis=0) - centroids[group]).T
    lengths = np.linalg.norm(towards, axis=0)
    return np.asarray(towards / np.where(lengths > 0, lengths, 1.0))
