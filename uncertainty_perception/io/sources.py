"""Opening the frame source that a user names."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.errors import PerceptionError, require_dependency
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.io.bag_files import list_storage_files
from uncertainty_perception.io.config import SourceConfig
from uncertainty_perception.io.frames import CameraImage, FrameSource, LazyFrame
from uncertainty_perception.io.image_files import IMAGE_SUFFIXES, list_images, read_image
from uncertainty_perception.io.video import VIDEO_SUFFIXES, open_video

VALIDATED_FRAME_COUNT = 10

logger = logging.getLogger(__name__)


def open_source(
    source: str, topic: str | None = None, config: SourceConfig | None = None
) -> FrameSource:
    """Open an image, a directory of images, a video, a camera index or a bag.

    Args:
        source: A path or a camera index. An empty string selects the demo's sample image.
        topic: The image topic of a bag that has several.
        config: If given, the frames have a context: extrinsics, poses and measurements.

    Raises:
        PerceptionError: The source is unreadable, or an option does not apply to it.
    """
    path = Path(source).expanduser()
    if source and not path.exists() and not (source.isdecimal() and len(source) <= 3):
        raise PerceptionError(f"{source} does not exist")
    if source and list_storage_files(path):
        with require_dependency("reading a bag", "pip install rosbags"):
            from uncertainty_perception.io.bag_source import open_bag
        return open_bag(path, topic, config)
    reject_bag_options(source, topic, config)
    config = config or SourceConfig()
    images = _open_images(source, path, config.bit_depth)
    read_context = partial(FrameContext, config.apply(None), roll=config.get_roll())
    return replace(
        images,
        frames=lambda: (replace(frame, read_context=read_context) for frame in images.frames()),
    )


def reject_bag_options(source: str, topic: str | None, config: SourceConfig | None) -> None:
    """Raise `PerceptionError` if a topic is set for `source`, which is not a bag."""
    config = config or SourceConfig()
    for option, value in (
        ("--topic", topic),
        ("--depth-topic", config.depth_topic),
        ("--scan-topic", config.scan_topic),
        ("--points-topic", config.points_topic),
    ):
        if value:
            raise PerceptionError(f"{option} is for bags, and '{source}' is not one")


def validate_source(source: FrameSource, name: str, fx: float | None = None) -> None:
    """Raise `PerceptionError` if none of the first frames is readable, or `fx` fits none."""
    error_message = f"{name} has no frames"
    for frame in islice(source.frames(), VALIDATED_FRAME_COUNT):
        try:
            frame.read().with_focal_length(fx)
            return
        except PerceptionError as error:
            error_message = str(error)
    raise PerceptionError(error_message)


def sample_frames(
    source: str, topic: str | None, max_count: int, config: SourceConfig | None = None
) -> Iterator[CameraImage]:
    """Yield at most `max_count` evenly spaced frames, or the first ones of a live camera.

    They are upright, as the network gets them, if `config` or a bag's TF gives the roll.
    """
    if not source:
        raise PerceptionError("SOURCE is empty")
    frame_source = open_source(source, topic, config or SourceConfig())
    validate_source(frame_source, source)
    frame_count = frame_source.frame_count or max_count
    step = math.ceil(frame_count / max_count)
    frames = islice(frame_source.frames(), 0, step * max_count, step)
    for frame in tqdm(frames, total=math.ceil(frame_count / step), unit="frame", disable=None):
        try:
            yield frame.read().rotate(frame.read_context().upright_turns)
        except PerceptionError as error:
            logger.warning("Skipping a frame: %s", error)


def _open_images(source: str, path: Path, bit_depth: int) -> FrameSource:
    if not source:
        return _open_sample_image()
    if not path.exists():
        return open_video(int(source))
    if path.is_dir():
        return _open_directory(path, bit_depth)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return _create_still_source(_read_camera_image(path, bit_depth), path.name)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return open_video(path)
    raise PerceptionError(
        f"{source} has the extension '{path.suffix}', expected that of an image, a video or a bag"
    )


def _create_still_source(image: CameraImage, name: str) -> FrameSource:
    return FrameSource(lambda: iter([LazyFrame(lambda: image, name)]), 1)


def _open_directory(directory: Path, bit_depth: int) -> FrameSource:
    paths = list_images(directory)
    if not paths:
        raise PerceptionError(f"{directory} contains neither images nor a bag")
    return FrameSource(
        lambda: (
            LazyFrame(partial(_read_camera_image, path, bit_depth), path.name) for path in paths
        ),
        len(paths),
    )


def _read_camera_image(path: Path, bit_depth: int) -> CameraImage:
    return CameraImage(read_image(path, bit_depth))


def _open_sample_image() -> FrameSource:
    """Open a garage from the Middlebury 2014 stereo set (Scharstein et al.), with intrinsics."""
    with require_dependency("the demo's sample image", "pip install scikit-image"):
        from skimage.data import stereo_motorcycle
    rgb = stereo_motorcycle()[0]
    camera = CameraModel(rgb.shape[1], rgb.shape[0], fx=994.978, fy=994.978, cx=311.193, cy=254.877)
    return _create_still_source(CameraImage(rgb, camera), "garage")
