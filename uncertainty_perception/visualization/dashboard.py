"""The `view/*` images of one frame, rendered on first access."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from uncertainty_perception.core.resize import resize_antialiased
from uncertainty_perception.inference.prediction import Prediction
from uncertainty_perception.monitoring.scores import FrameScores
from uncertainty_perception.visualization import panels
from uncertainty_perception.visualization.panels import ColorScale, render_map_panel

DEPTH_SCALE_ENDS_M = np.outer([0.1, 1, 10, 100], [1, 1.5, 2, 3, 4, 5, 7]).ravel()
DEPTH_SCALE_PERCENTILES = (2, 95)
DEPTH_CONFIDENCE_SCALE = ColorScale(
    "Depth confidence", 1, "", cv2.COLORMAP_CIVIDIS, is_bounded=True
)
DEPTH_ALEATORIC_SCALE = ColorScale("Depth: aleatoric std", 40, "% of depth", cv2.COLORMAP_INFERNO)
DEPTH_EPISTEMIC_SCALE = ColorScale("Depth: epistemic std", 20, "% of depth", cv2.COLORMAP_INFERNO)
LABEL_CONFIDENCE_SCALE = ColorScale(
    "Label confidence", 1, "", cv2.COLORMAP_CIVIDIS, is_bounded=True
)
LABEL_ALEATORIC_SCALE = ColorScale("Labels: aleatoric entropy", 3, "nats", cv2.COLORMAP_INFERNO)
LABEL_EPISTEMIC_SCALE = ColorScale("Labels: epistemic entropy", 2, "nats", cv2.COLORMAP_INFERNO)
SURE_COLOR, NOT_SURE_COLOR = (0, 84, 140), (190, 70, 0)
BANNER_HEIGHT = 36


def fit_depth_scale(depth: np.ndarray) -> ColorScale:
    """Return a logarithmic scale around (H, W) `depth`. Round ends keep it steady."""
    near, far = np.percentile(depth[::4, ::4], DEPTH_SCALE_PERCENTILES)
    ends = DEPTH_SCALE_ENDS_M
    first = np.searchsorted(ends[1:-1], near, side="right")
    last = max(np.searchsorted(ends[:-1], far), first + 1)
    return ColorScale("Depth", ends[last], "m", cv2.COLORMAP_VIRIDIS, min_value=ends[first])


class FrameViews:
    """Each view is an (H, W, 3) uint8 RGB image.

    `depth` and `segmentation` require that task. The other views show the tasks that the model has.
    """

    def __init__(
        self, rgb: np.ndarray, prediction: Prediction, scores: FrameScores, classes: Sequence[str]
    ) -> None:
        self._rgb = rgb
        self._prediction = prediction
        self._scores = scores
        self._classes = classes

    @cached_property
    def camera(self) -> np.ndarray:
        return panels.render_panel("Camera", self._resized_image)

    @cached_property
    def depth(self) -> np.ndarray:
        assert self._prediction.depth
        depth = self._prediction.depth.mean
        return render_map_panel(depth, fit_depth_scale(depth))

    @cached_property
    def segmentation(self) -> np.ndarray:
        assert self._prediction.segmentation
        label_map = self._prediction.segmentation.labels
        return panels.render_label_panel(label_map, self._resized_image, self._classes)

    @cached_property
    def aleatoric(self) -> np.ndarray:
        return self._render_uncertainty("aleatoric", LABEL_ALEATORIC_SCALE, DEPTH_ALEATORIC_SCALE)

    @cached_property
    def epistemic(self) -> np.ndarray:
        return self._render_uncertainty("epistemic", LABEL_EPISTEMIC_SCALE, DEPTH_EPISTEMIC_SCALE)

    @cached_property
    def dashboard(self) -> np.ndarray:
        """One row per task: the image or confidence, the result, and both uncertainties."""
        segmentation, depth = self._prediction.segmentation, self._prediction.depth
        results = ([self.segmentation] if segmentation else []) + ([self.depth] if depth else [])
        if segmentation:
            confidence = render_map_panel(segmentation.confidence, LABEL_CONFIDENCE_SCALE)
        elif depth:
            confidence = render_map_panel(depth.confidence, DEPTH_CONFIDENCE_SCALE)
        leading_columns = (
            [[self.camera, confidence]] if len(results) == 2 else [[self.camera], [confidence]]
        )
        columns = [*leading_columns, results, [self.aleatoric], [self.epistemic]]
        height, width, _ = self.camera.shape
        # Filled in place, since allocating this much memory takes longer than the drawing.
        canvas = np.empty(
            (BANNER_HEIGHT + len(results) * height, len(columns) * width, 3), np.uint8
        )
        canvas[:BANNER_HEIGHT] = self._render_banner(canvas.shape[1])
        for column, destination in zip(
            columns, np.hsplit(canvas[BANNER_HEIGHT:], len(columns)), strict=True
        ):
            np.concatenate(column, out=destination)
        return canvas

    @cached_property
    def _resized_image(self) -> np.ndarray:
        return resize_antialiased(self._rgb, panels.compute_content_size(self._prediction.size))

    def _render_uncertainty(
        self, name: str, label_scale: ColorScale, depth_scale: ColorScale
    ) -> np.ndarray:
        """Stack one panel per task. `name` is aleatoric or epistemic."""
        task_panels = []
        if segmentation := self._prediction.segmentation:
            task_panels.append(render_map_panel(getattr(segmentation, name), label_scale))
        if depth := self._prediction.depth:
            percent = 100 * getattr(depth, f"{name}_std") / depth.mean
            task_panels.append(render_map_panel(percent, depth_scale))
        return np.vstack(task_panels)

    def _render_banner(self, width: int) -> np.ndarray:
        scores, cause = self._scores, self._scores.diagnose()
        banner = panels.create_canvas(BANNER_HEIGHT, width, NOT_SURE_COLOR if cause else SURE_COLOR)
        status_text = f"NOT SURE: {cause.message}" if cause else "Familiar scene"
        scores_text = (
            f"confidence {scores.confidence:.2f}    shift {scores.shift:.2f} (limit 1)    "
            f"epistemic ratio {scores.epistemic_ratio:.2f}"
        )
        panels.draw_text(banner, status_text, (10, 24), 0.62)
        panels.draw_text(
            banner,
            scores_text,
            (width - panels.measure_text_width(scores_text, 0.55) - 10, 24),
            0.55,
        )
        return banner
