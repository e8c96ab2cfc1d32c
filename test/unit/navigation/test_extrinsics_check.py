import pytest

from support.synthetic_scene import BOX, CLASSES, EXTRINSICS, render_scene
from uncertainty_perception.core.errors import ExtrinsicsError, PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.navigation.config import NavigationConfig
from uncertainty_perception.navigation.extrinsics_check import check_extrinsics

FRAME = render_scene(BOX)
LABELS_ONLY = FRAME._replace(depth=None, lower=None)


@pytest.mark.parametrize(
    ("frame", "pose", "error_type", "expected_message"),
    [
        (FRAME, (40, 0.15), ExtrinsicsError, "camera_height 40 m"),
        (LABELS_ONLY, (0.4, -1), ExtrinsicsError, "camera_pitch -1 rad"),
        (LABELS_ONLY, (0.4, -0.3), PerceptionError, "floor above the horizon"),
        (FRAME, (0.4, 0.15, 3.14), PerceptionError, "camera_roll 3.14 rad"),
    ],
)
def test_wrong_extrinsics_are_named(frame, pose, error_type, expected_message):
    check_extrinsics(frame, EXTRINSICS, CLASSES, NavigationConfig())
    with pytest.raises(error_type, match=expected_message):
        check_extrinsics(frame, CameraExtrinsics.from_angles(*pose), CLASSES, NavigationConfig())
