"""The in-memory schema of manifest.json."""

from uncertainty_perception.core.config import Config
from uncertainty_perception.model_format.baseline import UNFITTED_BASELINE, Baseline
from uncertainty_perception.model_format.calibration import Calibration, DepthCalibration
from uncertainty_perception.model_format.spec import ModelSpec


class Manifest(Config, frozen=True):
    """A model's metadata. If `graph_sha256` is empty there is no graph, and `export` builds it."""

    spec: ModelSpec
    graph_sha256: str = ""
    float16_graph_sha256: str = ""  # empty without a float16 graph
    has_logits: bool = True  # whether the graph takes logit scaling and returns its logits
    metrics: dict[str, dict[str, float]] = {}
    calibration: Calibration
    baseline: Baseline

    @classmethod
    def create_uncalibrated(cls, spec: ModelSpec) -> "Manifest":
        """Return the manifest used during fitting, with no calibration and no shift detection."""
        depth = DepthCalibration.create_uncalibrated(spec.method.likelihood)
        calibration = Calibration(method="none", depth=depth, degradation_filter_size=5)
        return cls(spec=spec, calibration=calibration, baseline=UNFITTED_BASELINE)

    @property
    def is_calibrated(self) -> bool:
        """Whether ground truth has calibrated the confidence of every task."""
        spec, calibration = self.spec, self.calibration
        methods = [calibration.method] * bool(spec.classes)
        return "none" not in methods + [calibration.depth.method] * bool(spec.training_camera)

    def with_metrics(self, split: str, metrics: dict[str, float]) -> "Manifest":
        """Return a copy whose only metrics are `metrics` on `split`, rounded to four decimals."""
        rounded = {name: round(value, 4) for name, value in metrics.items()}
        return self.replace(metrics={split: rounded})
