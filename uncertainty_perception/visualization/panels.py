"""Renders a map as a panel with a title and a legend."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

CONTENT_WIDTH = 320
MARGIN = 6
TITLE_HEIGHT = 24
LEGEND_HEIGHT = 36
BACKGROUND = (24, 24, 28)
TEXT_COLOR = (235, 235, 235)
FONT = cv2.FONT_HERSHEY_SIMPLEX
MIN_NAMED_FRACTION = 0.015  # of the image; a smaller class has no room for its name

# Okabe and Ito's and Paul Tol's colorblind-safe palettes. No palette distinguishes 40 classes,
# so class names are also drawn on the regions.
COLORBLIND_SAFE_COLORS = np.frombuffer(
    bytes.fromhex(
        "56b4e9 e69f00 009e73 cc79a7 f0e442 0072b2 d55e00 332288 88ccee 44aa99 117733"
        "999933 ddcc77 cc6677 882255 aa4499 ee8866 ffaabb bbcc33 99ddff dddddd"
    ),
    np.uint8,
).reshape(-1, 3)
CLASS_COLORS = np.vstack([COLORBLIND_SAFE_COLORS, COLORBLIND_SAFE_COLORS // 2])


class ColorScale(NamedTuple):
    """An OpenCV colormap up to `max_value`. Unless `is_bounded`, its legend ends in "+".

    It is linear from 0, or logarithmic from a positive `min_value`.
    """

    title: str
    max_value: float
    unit: str
    colormap: int
    is_bounded: bool = False
    min_value: float = 0.0

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Return `values` with the scale's ends at 0 and 1."""
        if not self.min_value:
            return values / self.max_value
        ratios = np.maximum(values / self.min_value, 1)
        return np.log(ratios) / math.log(self.max_value / self.min_value)


def draw_text(
    canvas: np.ndarray,
    text: str,
    origin: tuple[int, int],
    font_scale: float = 0.42,
    color: Sequence[int] = TEXT_COLOR,
) -> None:
    """Draw `text` in place. `origin` is the (x, y) of its bottom left corner."""
    cv2.putText(canvas, text, origin, FONT, font_scale, color, 1, cv2.LINE_AA)


def measure_text_width(text: str, font_scale: float = 0.42) -> int:
    return cv2.getTextSize(text, FONT, font_scale, 1)[0][0]


def create_canvas(height: int, width: int, color: Sequence[int] = BACKGROUND) -> np.ndarray:
    canvas = np.empty((height, width, 3), np.uint8)
    cv2.rectangle(canvas, (0, 0), (width, height), color, cv2.FILLED)
    return canvas


def compute_content_size(map_size: Sequence[int]) -> tuple[int, int]:
    """Return the (width, height) at which a map of `map_size` (width, height) is drawn."""
    return CONTENT_WIDTH, round(CONTENT_WIDTH * map_size[1] / map_size[0])


def render_panel(title: str, content: np.ndarray, legend: np.ndarray | None = None) -> np.ndarray:
    """Return a uint8 RGB panel around `content`, which is (H, CONTENT_WIDTH, 3) uint8."""
    height = len(content)
    canvas = create_canvas(TITLE_HEIGHT + height + LEGEND_HEIGHT, CONTENT_WIDTH + 2 * MARGIN)
    draw_text(canvas, title, (MARGIN, TITLE_HEIGHT - 7), 0.48)
    canvas[TITLE_HEIGHT : TITLE_HEIGHT + height, MARGIN:-MARGIN] = content
    if legend is not None:
        canvas[-LEGEND_HEIGHT:, MARGIN:-MARGIN] = legend
    return canvas


def render_map_panel(values: np.ndarray, scale: ColorScale) -> np.ndarray:
    """Return a panel of non-negative (H, W) `values`, with a color bar."""
    gray = _resize_to_content(
        cv2.convertScaleAbs(scale.normalize(values), alpha=255), cv2.INTER_LINEAR
    )
    return render_panel(scale.title, _apply_colormap(gray, scale), _render_color_bar(scale))


def render_label_panel(
    labels: np.ndarray, image: np.ndarray, classes: Sequence[str], title: str = "Labels"
) -> np.ndarray:
    """Return a panel of (H, W) `labels` blended over `image`, which has the content size."""
    palette = np.resize(CLASS_COLORS, (len(classes), 3))
    label_colors = _resize_to_content(palette.take(labels, axis=0), cv2.INTER_NEAREST)
    content = cv2.addWeighted(label_colors, 0.65, image, 0.35, 0)
    fractions = np.bincount(labels.ravel()) / labels.size
    named_labels = [
        label for label in np.argsort(-fractions) if fractions[label] >= MIN_NAMED_FRACTION
    ]
    occupied = np.zeros(content.shape[:2], bool)
    for label in named_labels:
        _draw_region_name(content, labels == label, classes[label], occupied)
    return render_panel(
        title,
        content,
        _render_class_legend([(classes[label], palette[label]) for label in named_labels]),
    )


def _resize_to_content(values: np.ndarray, interpolation: int) -> np.ndarray:
    return cv2.resize(
        values, compute_content_size(values.shape[1::-1]), interpolation=interpolation
    )


def _apply_colormap(gray: np.ndarray, scale: ColorScale) -> np.ndarray:
    return cv2.LUT(cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB), _get_color_table(scale.colormap))


@lru_cache
def _get_color_table(colormap: int) -> np.ndarray:
    """Return the RGB lookup table, which cv2.applyColorMap would rebuild for every image."""
    return cv2.applyColorMap(np.arange(256, dtype=np.uint8), colormap)[..., ::-1].copy()


@lru_cache
def _render_color_bar(scale: ColorScale) -> np.ndarray:
    legend = create_canvas(LEGEND_HEIGHT, CONTENT_WIDTH)
    legend[4:14] = _apply_colormap(np.linspace(0, 255, CONTENT_WIDTH).astype(np.uint8)[None], scale)
    low, high = scale.min_value, scale.max_value
    middle = math.sqrt(low * high) or high / 2
    ticks = [f"{low:g}", f"{middle:.2g}", f"{high:g}{'' if scale.is_bounded else '+'} {scale.unit}"]
    for fraction, tick in zip((0, 0.5, 1), map(str.strip, ticks), strict=True):
        draw_text(legend, tick, (round(fraction * (CONTENT_WIDTH - measure_text_width(tick))), 28))
    return legend


def _draw_region_name(
    content: np.ndarray, region: np.ndarray, name: str, occupied: np.ndarray
) -> None:
    """Draw `name` at the region's innermost point, unless it would overlap another name."""
    border_distances = cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L1, 3)
    column, row = cv2.minMaxLoc(border_distances)[3]
    zoom, width = CONTENT_WIDTH / region.shape[1], measure_text_width(name)
    x = max(min(round(column * zoom - width / 2), CONTENT_WIDTH - width - 2), 2)
    y = max(min(round(row * zoom + 3), len(content) - 5), 12)
    box = np.s_[y - 11 : y + 4, x - 2 : x + width + 2]
    if not occupied[box].any():
        occupied[box], content[box] = True, BACKGROUND
        draw_text(content, name, (x, y))


def _render_class_legend(entries: list[tuple[str, np.ndarray]]) -> np.ndarray:
    legend = create_canvas(LEGEND_HEIGHT, CONTENT_WIDTH)
    x, y = 0, 14
    for name, color in entries:
        width = 14 + measure_text_width(name)
        if x and x + width > CONTENT_WIDTH:
            x, y = 0, y + 16
        if y > LEGEND_HEIGHT:
            break
        cv2.rectangle(legend, (x, y - 9), (x + 9, y), color.tolist(), cv2.FILLED)
        draw_text(legend, name, (x + 13, y))
        x += width + 8
    return legend
