"""Two furnished rooms with a door between them, rendered by MuJoCo from a robot's camera."""

import math
from itertools import islice
from typing import NamedTuple

import cv2
import mujoco
import numpy as np
from scipy import ndimage
from skimage import data

from uncertainty_perception.core.camera import CameraModel
from uncertainty_perception.core.extrinsics import CameraPoseConfig
from uncertainty_perception.core.frame_context import Pose2D
from uncertainty_perception.data.camera_faults import add_sensor_noise
from uncertainty_perception.io.image_files import write_image

ROOM_LENGTH_M, ROOM_WIDTH_M, ROOM_HEIGHT_M, DOOR_WIDTH_M = 4.0, 4.0, 2.5, 0.9
ROBOT_RADIUS_M, ROBOT_HEIGHT_M = 0.2, 0.6
CAMERA_POSE = CameraPoseConfig(camera_x=0.1, camera_height=0.5, camera_pitch=0.25)
CAMERA = CameraModel.from_focal_lengths(320, 240, 233.0, 233.0)  # 69° wide
MIN_PASSAGE_RADIUS_M = 0.42  # every scene has a route with this clearance
BOX, PLANE = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_PLANE


class Box(NamedTuple):
    """A center and half extents in meters, and a rotation about the vertical."""

    center: tuple
    half_size: tuple
    material: str
    yaw: float = 0.0


def create_noise(rng, rows, columns):
    return cv2.resize(rng.normal(size=(rows, columns)), (256, 256), interpolation=cv2.INTER_CUBIC)


def create_textures(rng):
    """Return (256, 256, 3) colors from 0 to 1 by material name."""

    def tint(color, noise):
        return np.multiply(color, 1 + noise[..., None])

    def create_wood(color):
        return tint(color, 0.06 * create_noise(rng, 90, 4) + 0.04 * create_noise(rng, 12, 3))

    def create_fabric(color):
        return tint(color, 0.05 * create_noise(rng, 128, 128) + 0.04 * create_noise(rng, 6, 6))

    planks = create_wood(rng.uniform(0.8, 1.15) * np.array([0.6, 0.43, 0.27]))
    planks *= np.repeat(rng.uniform(0.85, 1.1, 8), 32)[:, None, None]
    planks[::32] *= 0.6
    tiles = tint(rng.uniform(0.55, 0.7) * np.array([1, 0.95, 0.85]), create_noise(rng, 24, 24) / 40)
    tiles[::128] = tiles[:, ::128] = 0.3
    carpet = create_fabric(rng.uniform(0.3, 0.4) + rng.uniform(0, 0.08, 3))
    pictures = (data.coffee(), data.rocket(), data.chelsea())
    return {
        "floor": (planks, tiles, carpet)[rng.integers(3)],
        "wall": tint(rng.uniform((0.8, 0.78, 0.7), 0.88), 0.012 * create_noise(rng, 40, 40)),
        "trim": create_wood((0.45, 0.3, 0.2)) if rng.random() < 0.5 else np.ones((256, 256, 3)),
        "wood": create_wood(rng.uniform(0.5, 1.3) * np.array([0.5, 0.33, 0.2])),
        "fabric": create_fabric(rng.uniform(0.15, 0.55, 3)),
        "cardboard": create_fabric((0.66, 0.5, 0.32)),
        "dark": create_fabric((0.12, 0.12, 0.13)),
        "picture": cv2.resize(pictures[rng.integers(3)], (256, 256)) / 255,
    }


def create_cabinet():
    return [
        Box((0, 0, 0.04), (0.18, 0.36, 0.04), "dark"),
        Box((0, 0, 0.86), (0.23, 0.41, 0.02), "wood"),
        Box((0, 0, 0.45), (0.2, 0.38, 0.39), "dark"),
        *(Box((0, 0, z), (0.215, 0.39, 0.12), "wood") for z in (0.2, 0.455, 0.71)),
        *(Box((0, 0, z), (0.235, 0.06, 0.01), "dark") for z in (0.2, 0.455, 0.71)),
    ]


def create_armchair():
    return [
        Box((0, 0, 0.16), (0.32, 0.3, 0.13), "fabric"),
        Box((0.03, 0, 0.37), (0.31, 0.25, 0.07), "fabric"),
        Box((-0.27, 0, 0.45), (0.08, 0.36, 0.4), "fabric"),
        *(Box((0, y, 0.31), (0.34, 0.06, 0.28), "fabric") for y in (-0.32, 0.32)),
    ]


def create_chair():
    legs = [(x, y) for x in (-0.19, 0.19) for y in (-0.19, 0.19)]
    return [
        Box((0, 0, 0.44), (0.22, 0.22, 0.025), "fabric"),
        Box((-0.2, 0, 0.7), (0.02, 0.21, 0.24), "wood"),
        *(Box((x, y, 0.21), (0.022, 0.022, 0.21), "wood") for x, y in legs),
    ]


def create_carton():
    return [
        Box((0, 0, 0.19), (0.18, 0.23, 0.19), "cardboard"),
        Box((0, 0, 0.33), (0.182, 0.025, 0.052), "trim"),
    ]


FURNITURE = (create_cabinet, create_armchair, create_chair, create_carton)


def create_walls(door_y):
    """Return the walls, with baseboards and pictures. The door is at x = 0."""
    length, half_width, half_door = ROOM_LENGTH_M, ROOM_WIDTH_M / 2, DOOR_WIDTH_M / 2
    segments = [(0, side * half_width, length, 0) for side in (-1, 1)]
    segments += [(side * length, 0, 0, half_width) for side in (-1, 1)]
    boxes = [
        Box((0, 0, ROOM_HEIGHT_M), (length, half_width, 0.02), "wall"),
        Box((0, door_y, 2.3), (0.05, half_door + 0.1, 0.25), "wall"),
    ]
    for side in (-1, 1):
        start, end = door_y + side * (half_door + 0.08), side * half_width
        segments.append((0, (start + end) / 2, 0, abs(end - start) / 2 - 0.05))
        boxes.append(Box((0, start - side * 0.04, 1.04), (0.075, 0.04, 1.04), "trim"))
        for x in (-2, 2):
            boxes.append(Box((x, side * half_width, 1.2), (0.35, 0.07, 0.25), "picture"))
    for x, y, half_x, half_y in segments:
        boxes.append(Box((x, y, 1.25), (half_x + 0.05, half_y + 0.05, 1.25), "wall"))
        boxes.append(Box((x, y, 0.05), (half_x + 0.065, half_y + 0.065, 0.05), "trim"))
    return boxes


def transform_boxes(boxes, pose):
    return [
        box._replace(center=(*pose.transform_points(*box.center[:2]), box.center[2]), yaw=pose.yaw)
        for box in boxes
    ]


def compute_distance(boxes, x, y):
    """Return the distance in the plane to the nearest box that is as low as the robot."""
    distances = []
    for box in boxes:
        if box.center[2] - box.half_size[2] < ROBOT_HEIGHT_M:
            offsets = Pose2D(yaw=-box.yaw).transform_points(x - box.center[0], y - box.center[1])
            gaps = [np.maximum(np.abs(offsets[it]) - box.half_size[it], 0) for it in (0, 1)]
            distances.append(np.hypot(*gaps))
    return np.min(distances, axis=0)


class SimulatedRooms:
    """A random scene. In each room, one piece of furniture stands in the direct way."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self._textures = create_textures(rng)
        self._renderer = None
        self._generate_layout(rng)
        while not self._has_route():
            self._generate_layout(rng)

    def compute_clearance(self, pose):
        """Return the gap in meters around the robot, which is negative in a collision."""
        return float(compute_distance(self._boxes, pose.x, pose.y)) - ROBOT_RADIUS_M

    def render_image(self, pose):
        if not self._renderer:
            model = self._compile_model()
            self._data = mujoco.MjData(model)
            self._renderer = mujoco.Renderer(model, CAMERA.height, CAMERA.width)
        self._data.mocap_pos[0] = pose.x, pose.y, 0
        self._data.mocap_quat[0] = to_quaternion(pose.yaw)
        mujoco.mj_forward(self._renderer.model, self._data)
        self._renderer.update_scene(self._data, "camera")
        rgb = cv2.GaussianBlur(self._renderer.render(), (3, 3), 0.6)
        return cv2.convertScaleAbs(rgb, alpha=min(115 / rgb.mean(), 1.6))  # automatic exposure

    def close(self):
        if self._renderer:
            self._renderer.close()
            self._renderer = None

    def _generate_layout(self, rng):
        door_y, start_y, goal_y = rng.uniform(-0.9, 0.9, 3)
        self.start = Pose2D(-3.4, start_y, rng.uniform(-0.4, 0.4))
        self.goal = Pose2D(3.2, goal_y)
        self._boxes = create_walls(door_y)
        for side, y in ((-1, start_y), (1, goal_y)):
            x, offset, yaw = rng.uniform((1.5, -0.2, -math.pi), (1.9, 0.2, math.pi))
            poses = [Pose2D(side * x, (y + door_y) / 2 + offset, yaw)]
            poses += [
                Pose2D(side * rng.uniform(0.6, 3.4), wall * 1.6, -wall * math.pi / 2)
                for wall in (-1, 1)
            ]
            for pose in poses:
                self._boxes += transform_boxes(FURNITURE[rng.integers(len(FURNITURE))](), pose)

    def _has_route(self):
        step, half_size = 0.02, np.array([ROOM_LENGTH_M, ROOM_WIDTH_M / 2])
        x, y = np.meshgrid(*(np.arange(-it, it, step) for it in half_size), indexing="ij")
        regions, _ = ndimage.label(compute_distance(self._boxes, x, y) > MIN_PASSAGE_RADIUS_M)
        start, goal = (
            regions[tuple(((pose[:2] + half_size) / step).astype(int))]
            for pose in (self.start, self.goal)
        )
        return start == goal != 0

    def _compile_model(self):
        spec = mujoco.MjSpec()
        spec.visual.quality.offsamples, spec.visual.quality.shadowsize = 0, 0
        spec.visual.headlight.ambient, spec.visual.headlight.diffuse = [0.4] * 3, [0.1] * 3
        spec.visual.headlight.specular, spec.visual.map.znear = [0] * 3, 0.003
        textures = self._textures | {"floor": self._shade_floor()}
        for name, colors in textures.items():
            kind = (
                mujoco.mjtTexture.mjTEXTURE_2D
                if name == "floor"
                else mujoco.mjtTexture.mjTEXTURE_CUBE
            )
            pixels = (colors.clip(0, 1) * 255).astype(np.uint8)
            if name != "floor":
                pixels = np.tile(pixels, (6, 1, 1))
            height, width, _ = pixels.shape
            texture = spec.add_texture(name=name, type=kind, width=width, height=height)
            texture.data = pixels.tobytes()
            material = spec.add_material(name=name, specular=0.05)
            material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
        world = spec.worldbody
        world.add_geom(type=PLANE, size=(ROOM_LENGTH_M, ROOM_WIDTH_M / 2, 0.5), material="floor")
        for box in self._boxes:
            quaternion = to_quaternion(box.yaw)
            world.add_geom(
                type=BOX, pos=box.center, size=box.half_size, quat=quaternion, material=box.material
            )
        for x in (-2, 2):
            world.add_light(
                pos=(x, 0, 2.3), cutoff=180, diffuse=[0.5] * 3, attenuation=(1, 0, 0.04)
            )
        pitch = CAMERA_POSE.camera_pitch
        world.add_body(mocap=True).add_camera(
            name="camera",
            pos=(CAMERA_POSE.camera_x, 0, CAMERA_POSE.camera_height),
            xyaxes=(0, -1, 0, math.sin(pitch), 0, math.cos(pitch)),
            fovy=math.degrees(2 * math.atan(CAMERA.height / 2 / CAMERA.fy)),
        )
        return spec.compile()

    def _shade_floor(self):
        """Return the whole floor's texture, with soft shadows around whatever stands on it."""
        colors = np.tile(self._textures["floor"], (int(ROOM_WIDTH_M), int(2 * ROOM_LENGTH_M), 1))
        x, y = np.meshgrid(
            np.linspace(-ROOM_LENGTH_M, ROOM_LENGTH_M, 320),
            np.linspace(ROOM_WIDTH_M / 2, -ROOM_WIDTH_M / 2, 160),
        )
        light = 1 - 0.4 * np.exp(-compute_distance(self._boxes, x, y) / 0.15)
        return colors * cv2.resize(light, colors.shape[1::-1])[..., None]


def to_quaternion(yaw):
    """Return w, x, y and z of a rotation about the vertical."""
    return math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)


def write_site_images(directory, seeds, images_per_scene=20):
    """Write views from random poses at which the robot fits, as a drive around a site gives."""
    directory.mkdir()
    for seed in seeds:
        scene, rng = SimulatedRooms(seed), np.random.default_rng(seed)
        limits = np.array([ROOM_LENGTH_M, ROOM_WIDTH_M / 2, math.pi])
        poses = (Pose2D(*it) for it in rng.uniform(-limits, limits, (1000, 3)))
        poses = (pose for pose in poses if scene.compute_clearance(pose) > 0.2)
        for index, pose in enumerate(islice(poses, images_per_scene)):
            rgb = add_sensor_noise(scene.render_image(pose), rng)
            write_image(directory / f"{seed}_{index}.png", rgb)
        scene.close()
