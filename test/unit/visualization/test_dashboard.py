import cv2
import numpy as np
import pytest

from uncertainty_perception.visualization.dashboard import fit_depth_scale


@pytest.mark.parametrize(("near_m", "far_m"), [(0.7, 3), (4, 80)], ids=["room", "street"])
def test_depth_uses_most_of_color_scale(near_m, far_m):
    depth = np.tile(np.geomspace(near_m, far_m, 160, dtype=np.float32), (120, 1))
    assert np.ptp(fit_depth_scale(depth).normalize(depth).clip(0, 1)) > 0.75


@pytest.mark.parametrize("depth_m", [0.01, 2, 1000])
def test_constant_depth_has_nonempty_scale(depth_m):
    scale = fit_depth_scale(np.full((8, 8), depth_m, np.float32))
    assert 0 < scale.min_value < scale.max_value


def test_compressed_view_is_smaller_and_keeps_colors(sample_image):
    header = pytest.importorskip("std_msgs.msg", reason="needs ROS 2").Header()
    from uncertainty_perception.ros.common.conversions import build_jpeg_message

    jpeg = np.asarray(build_jpeg_message(sample_image, header).data)
    assert jpeg.nbytes < sample_image.nbytes / 8
    assert cv2.PSNR(cv2.imdecode(jpeg, cv2.IMREAD_COLOR)[..., ::-1], sample_image) > 28
