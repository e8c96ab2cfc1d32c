import math
from types import SimpleNamespace

import numpy as np
import pytest

from uncertainty_perception import PerceptionError
from uncertainty_perception.io.range_messages import (
    MAX_POINT_COUNT,
    decode_point_cloud,
    decode_scan,
)


def create_cloud(points, dtype="<f4", names="xyz", row_padding=0):
    """Return an organized cloud whose points start with an unaligned `ring` field."""
    records = np.zeros(points.shape[:2], [("ring", "u2"), *((name, dtype) for name in names)])
    for index, name in enumerate(names):
        records[name] = points[..., index]
    rows = np.pad(records.view(np.uint8), ((0, 0), (0, row_padding)))
    datatype = {4: 7, 8: 8}[np.dtype(dtype).itemsize]
    return SimpleNamespace(
        height=points.shape[0],
        width=points.shape[1],
        fields=[
            SimpleNamespace(name=name, offset=records.dtype.fields[name][1], datatype=datatype)
            for name in names
        ],
        is_bigendian=dtype[0] == ">",
        point_step=records.itemsize,
        row_step=rows.shape[1],
        data=rows.tobytes(),
    )


def test_scan_keeps_only_valid_returns():
    ranges = [1, math.inf, 2, math.nan, 0, 10]
    scan = SimpleNamespace(
        ranges=ranges, angle_min=0, angle_increment=math.pi / 4, range_min=0.1, range_max=10
    )
    assert np.allclose(decode_scan(scan), [[1, 0, 0], [0, 2, 0]], atol=1e-6)


@pytest.mark.parametrize("layout", [{}, {"dtype": ">f8"}, {"row_padding": 6}])
def test_cloud_layouts_decode_identically(layout):
    points = np.arange(24.0).reshape(2, 4, 3)
    points[0, 0, 1] = math.nan
    assert np.array_equal(
        decode_point_cloud(create_cloud(points, **layout)), points.reshape(-1, 3)[1:]
    )


def test_large_cloud_is_subsampled_from_every_ring():
    points = np.broadcast_to(np.arange(64.0)[:, None], (2000, 64, 3))
    decoded = decode_point_cloud(create_cloud(points))
    assert MAX_POINT_COUNT / 2 < len(decoded) <= MAX_POINT_COUNT
    assert len(np.unique(decoded)) == 64


def test_malformed_cloud_raises():
    with pytest.raises(PerceptionError, match=r"fields \['x', 'y'\], expected x, y and z"):
        decode_point_cloud(create_cloud(np.ones((1, 2, 3)), names="xy"))
    truncated = create_cloud(np.ones((2, 2, 3)))
    truncated.data = truncated.data[:-5]
    with pytest.raises(PerceptionError, match="51 bytes, expected 56"):
        decode_point_cloud(truncated)
