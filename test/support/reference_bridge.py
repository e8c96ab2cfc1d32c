"""The real cv_bridge, in an interpreter that has it, which runs this file as a script."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FIELDS = ("height", "width", "step", "encoding", "is_bigendian")


@functools.cache
def _find_interpreter():
    # The rclpy wheels' libraries must not reach Debian's Python.
    clean_environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    for python, environment in ((sys.executable, None), ("/usr/bin/python3", clean_environment)):
        probe = [python, "-c", "import cv2, cv_bridge.boost.cv_bridge_boost"]
        if not Path(python).exists():
            continue
        if subprocess.run(probe, env=environment, capture_output=True).returncode == 0:
            return python, environment
    return None


def decode_with_cv_bridge(messages, encoding):
    """Return each message as cv_bridge decodes it, or None where it raises."""
    import pytest

    if _find_interpreter() is None:
        pytest.skip("needs cv_bridge: ROS's, or Debian's python3-cv-bridge and python3-opencv")
    python, environment = _find_interpreter()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index, message in enumerate(messages):
            fields = {field: getattr(message, field) for field in FIELDS}
            (directory / f"{index}.json").write_text(json.dumps(fields))
            (directory / f"{index}.data").write_bytes(bytes(message.data))
        subprocess.run([python, __file__, directory, encoding], env=environment, check=True)
        paths = [directory / f"{index}.npy" for index in range(len(messages))]
        return [np.load(path) if path.exists() else None for path in paths]


if __name__ == "__main__":
    import cv2  # noqa: F401  cv_bridge needs it loaded first
    from cv_bridge import CvBridge, CvBridgeError

    for path in Path(sys.argv[1]).glob("*.json"):
        data = path.with_suffix(".data").read_bytes()
        message = SimpleNamespace(**json.loads(path.read_text()), data=data)
        try:
            np.save(path.with_suffix(".npy"), CvBridge().imgmsg_to_cv2(message, sys.argv[2]))
        except CvBridgeError:
            continue
