"""Small synthetic datasets."""

import cv2
import numpy as np
import yaml
from PIL import Image
from skimage.data import stereo_motorcycle

from uncertainty_perception.io.image_files import write_image

GARAGE_EXTRINSICS = {"camera_height": 1.087, "camera_pitch": 0.264, "camera_roll": -0.013}


def write_synthetic_dataset(root):
    """Write red balls at 1 m before a textured wall at 3 m, which a network learns in seconds."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 6), ("test", 6)):
        for directory in ("images", "labels", "depth"):
            (root / split / directory).mkdir(parents=True)
        for index in range(count):
            center = rng.integers(30, 90, 2).tolist()
            ball = cv2.circle(np.zeros((120, 160), np.uint8), center, 35, 1, cv2.FILLED)
            rgb = cv2.resize(rng.integers(90, 160, (12, 16, 3), np.uint8), (160, 120))
            rgb[ball > 0] = (220, 30, 30)
            depth = np.where(ball, 1000, 3000) * rng.uniform(0.9, 1.1, ball.shape)
            write_image(root / split / "images" / f"{index}.jpg", rgb)
            Image.fromarray(ball).save(root / split / "labels" / f"{index}.png")
            cv2.imwrite(str(root / split / "depth" / f"{index}.png"), depth.astype(np.uint16))
    config = {
        "classes": ["wall", "ball"],
        "depth_scale": 0.001,
        "camera": {"fx": 60, "fy": 60},  # a far wider field of view than that of `indoor`
    }
    (root / "dataset.yaml").write_text(yaml.safe_dump(config))
    return root


def write_garage_dataset(root, image_count=3):
    """Write a `val` split that repeats one real image, with its stereo depth and extrinsics.

    The image is the Middlebury 2014 motorcycle, and the extrinsics are fitted to its floor.
    Its poses advance by 0.1 m and 0.05 rad every 0.25 s.
    """
    rgb, _, disparity = stereo_motorcycle()
    depth_mm = np.nan_to_num(994.978 * 193.001 / (disparity + 31.086)).astype(np.uint16)
    rows = ["name,seconds,x,y,yaw"]
    for directory in ("images", "depth"):
        (root / "val" / directory).mkdir(parents=True)
    for index in range(image_count):
        # Identical images would count as a frozen camera.
        write_image(root / "val" / "images" / f"{index}.jpg", cv2.convertScaleAbs(rgb, beta=index))
        cv2.imwrite(str(root / "val" / "depth" / f"{index}.png"), depth_mm)
        rows.append(f"{index},{10 + 0.25 * index},{0.1 * index},2,{0.05 * index}")
    (root / "val" / "poses.csv").write_text("\n".join(rows))
    config = {
        "depth_scale": 0.001,
        "camera": {"fx": 994.978, "fy": 994.978, "cx": 311.193, "cy": 254.877},
        "extrinsics": GARAGE_EXTRINSICS,
    }
    (root / "dataset.yaml").write_text(yaml.safe_dump(config))
    return root


def update_dataset_config(root, **values):
    path = root / "dataset.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | values))
