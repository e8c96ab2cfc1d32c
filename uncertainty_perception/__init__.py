"""Monocular depth and semantic segmentation with calibrated uncertainty."""

from typing import TYPE_CHECKING, Any

from uncertainty_perception.core.errors import PerceptionError, require_dependency

if TYPE_CHECKING:
    from uncertainty_perception.importing.pipeline import import_model as import_model
    from uncertainty_perception.inference.estimator import Estimator

# import_model needs the extra [train], so `import *` leaves it out.
__all__ = ["Estimator", "PerceptionError"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the monitor and `--help` do not load ONNX Runtime.
    if name == "Estimator":
        from uncertainty_perception.inference.estimator import Estimator

        return Estimator
    if name == "import_model":
        with require_dependency("importing a network", "install the extra [train]"):
            from uncertainty_perception.importing.pipeline import import_model

        return import_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
