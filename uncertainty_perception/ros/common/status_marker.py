"""The alert as RViz markers: wrapped text on a plate, both of which face the viewer."""

import textwrap

from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point, Pose, Vector3
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

TEXT_COLOR = ColorRGBA(r=1.0, g=1.0, b=1.0, a=1.0)
# RViz draws the text over a plate only if the plate is translucent.
SURE_COLOR = ColorRGBA(r=0.0, g=0.25, b=0.45, a=0.95)
NOT_SURE_COLOR = ColorRGBA(r=0.65, g=0.2, b=0.0, a=0.95)
MAX_LINE_LENGTH = 32
LINE_HEIGHT_M, CHARACTER_WIDTH_M = 0.16, 0.075
SPACE_WIDTH_M = 0.06  # RViz's default is wider than the view
OFFSET_M = -0.9  # along the optical axis: behind the camera, no point covers the text


def build_status_markers(text: str, is_sure: bool, frame_id: str, is_optical: bool) -> MarkerArray:
    """`is_optical` is true if the z axis of `frame_id` points forward, and false if x does."""
    lines = [it for line in text.splitlines() for it in textwrap.wrap(line, MAX_LINE_LENGTH)]
    width = (max(map(len, lines)) + 2) * CHARACTER_WIDTH_M
    height = (len(lines) + 1) * LINE_HEIGHT_M
    common = {
        # Without a stamp RViz takes the newest transform, also when frames have stopped.
        "header": Header(frame_id=frame_id),
        "ns": "status",
        "pose": Pose(position=Point(z=OFFSET_M) if is_optical else Point(x=OFFSET_M)),
        "lifetime": Duration(sec=1),
    }
    label = Marker(
        type=Marker.TEXT_VIEW_FACING,
        text="\n".join(lines),
        color=TEXT_COLOR,
        scale=Vector3(x=SPACE_WIDTH_M, z=LINE_HEIGHT_M),
        **common,
    )
    plate = Marker(
        id=1,
        type=Marker.POINTS,
        points=[Point()],
        color=SURE_COLOR if is_sure else NOT_SURE_COLOR,
        scale=Vector3(x=width, y=height),
        **common,
    )
    return MarkerArray(markers=[label, plate])
