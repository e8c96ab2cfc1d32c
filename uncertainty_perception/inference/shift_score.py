"""Mahalanobis distance of feature statistics, and the shift score."""

import numpy as np

from uncertainty_perception.model_format.baseline import Baseline, FeatureDistribution, Site


class FeatureDistance:
    """The Mahalanobis distance to the nearest of `centroids`, or to the training mean if None."""

    def __init__(
        self, distribution: FeatureDistribution, centroids: list[list[float]] | None = None
    ) -> None:
        self._centroids = np.array(centroids or [distribution.mean])
        self._std = np.array(distribution.std)
        self._components = np.array(distribution.components)

    def __call__(self, statistics: np.ndarray) -> float:
        """Return the distance of one frame's (F,) feature statistics."""
        offsets = (statistics - self._centroids) / self._std
        # einsum, since BLAS would wake threads that then spin against ONNX Runtime's.
        projections = np.einsum("kd,cd->ck", self._components.reshape(-1, len(statistics)), offsets)
        squared_distances = np.square(offsets).sum(1) - np.square(projections).sum(1)
        return float(np.sqrt(np.maximum(squared_distances.min(), 0)))


class ShiftScore:
    """The larger of feature distance and epistemic ratio, each divided by its threshold."""

    def __init__(self, baseline: Baseline) -> None:
        self._offset = baseline.distance_offset
        self._references: list[tuple[Baseline | Site, FeatureDistance]] = [
            (baseline, FeatureDistance(baseline.features)),
            *(
                (site, FeatureDistance(baseline.features, site.centroids))
                for site in baseline.sites
            ),
        ]

    def __call__(self, statistics: np.ndarray, epistemic_ratio: float) -> list[float]:
        """Return the score against the training distribution, followed by one for each site."""
        return [
            max(
                (distance(statistics) - self._offset)
                / (reference.distance_threshold - self._offset),
                epistemic_ratio / reference.epistemic_ratio_threshold,
            )
            for reference, distance in self._references
        ]
