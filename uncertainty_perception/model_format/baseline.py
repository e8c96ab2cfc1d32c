"""The stored reference distributions and thresholds of the shift score."""

from typing import Optional

from pydantic import Field

from uncertainty_perception.core.config import Config


class FeatureDistribution(Config, frozen=True):
    """A probabilistic PCA model of F standardized feature statistics.

    With `z = (statistics - mean) / std`, the squared Mahalanobis distance is
    `|z|² - |components @ z|²`.

    Attributes:
        mean: (F,) mean on the training images.
        std: (F,) standard deviation, times that of the residual outside the components.
        components: (K, F) principal components, each scaled by
            `sqrt(1 - residual variance / its variance)`.
    """

    mean: list[float]
    std: list[float]
    components: list[list[float]]


class Site(Config, frozen=True):
    """A deployment site that a user has declared in-distribution, with its own thresholds.

    Attributes:
        centroids: (N, F) k-means centroids of the site's feature statistics.
    """

    distance_threshold: float = Field(gt=0)
    epistemic_ratio_threshold: float = Field(gt=0)
    centroids: list[list[float]]


class Baseline(Config, frozen=True):
    """The training distribution, its thresholds, and any added sites.

    Attributes:
        distance_offset: Subtracted from distances and their thresholds, since in many
            dimensions even a typical frame is far from the mean.
        median_epistemic: The denominator of `epistemic_ratio`.
        max_sampled_epistemic: The most that the samples' own term adds to its numerator.
    """

    features: FeatureDistribution
    distance_offset: float = Field(default=0.0, ge=0)
    distance_threshold: float = Field(gt=0)
    median_epistemic: float = Field(gt=0)
    max_sampled_epistemic: Optional[float] = None  # noqa: UP045 (pydantic 1.8 cannot read `X | Y`)
    epistemic_ratio_threshold: float = Field(gt=0)
    median_confidence: float = Field(ge=0, le=1)
    sites: list[Site] = []


# Used during fitting: no frame is flagged, and the epistemic ratio is the unnormalized mean.
UNFITTED_BASELINE = Baseline(
    features=FeatureDistribution(mean=[0], std=[1], components=[]),
    distance_threshold=1e12,
    median_epistemic=1,
    epistemic_ratio_threshold=1e12,
    median_confidence=1,
)
