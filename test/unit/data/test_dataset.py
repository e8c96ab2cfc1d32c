"""Loading datasets, in the variants that users' tools write."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from support.synthetic_dataset import update_dataset_config
from uncertainty_perception import PerceptionError
from uncertainty_perception.core.extrinsics import CameraExtrinsics
from uncertainty_perception.data.dataset import DatasetSplit, open_split, open_train_and_val
from uncertainty_perception.io.config import CameraPoseOverrides
from uncertainty_perception.model_format.spec import ModelSpec


def rewrite_files(root, directory, convert, suffix=".png"):
    for path in list((root / "train" / directory).iterdir()):
        image = convert(np.asarray(Image.open(path)))
        path.unlink()
        image.save(path.with_suffix(suffix))


def capitalize_suffixes(root):
    for path in list(root.glob("train/*/*")):
        path.rename(path.with_suffix(path.suffix.upper()))


def add_stray_files(root):
    for directory in ("images", "depth", "labels"):
        for name in ("Thumbs.db", ".DS_Store", "._3.png", "notes.txt"):
            (root / "train" / directory / name).write_text("?")
        (root / "train" / directory / "old").mkdir()
    for preview in ("train/depth/3.jpg", "train/labels/3.tif", "train/labels/legend.png"):
        Image.new("RGB", (9, 9), "red").save(root / preview)


def create_palette_image(labels):
    image = Image.fromarray(labels)
    image.putpalette([200, 10, 10, 10, 10, 200])
    return image


def save_yaml_as(encoding):
    def save(root):
        text = (root / "dataset.yaml").read_text().replace("0.001", "1e-3")
        (root / "dataset.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))

    return save


VARIANTS = {
    "upper-case suffixes": capitalize_suffixes,
    "stray files": add_stray_files,
    "palette labels": lambda root: rewrite_files(root, "labels", create_palette_image),
    "one-bit labels": lambda root: rewrite_files(root, "labels", lambda x: Image.fromarray(x > 0)),
    "gray labels saved as color": lambda root: rewrite_files(
        root, "labels", lambda x: Image.fromarray(x).convert("RGBA")
    ),
    "depth at twice the size": lambda root: rewrite_files(
        root, "depth", lambda x: Image.fromarray(x.repeat(2, 0).repeat(2, 1))
    ),
    "float depth": lambda root: rewrite_files(
        root, "depth", lambda x: Image.fromarray(x.astype(np.float32)), ".tif"
    ),
    "Notepad": save_yaml_as("utf-8-sig"),
    "PowerShell": save_yaml_as("utf-16"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dataset_variants_load_identically(dataset, variant):
    expected = list(DatasetSplit(dataset, "train"))
    VARIANTS[variant](dataset)
    for before, after in zip(expected, DatasetSplit(dataset, "train"), strict=True):
        np.testing.assert_equal(vars(after), vars(before))


def test_focal_length_scales_with_a_resize_but_not_a_crop(dataset):
    for directory, suffix in (("images", "jpg"), ("depth", "png"), ("labels", "png")):
        resized, cropped = (dataset / "train" / directory / f"{index}.{suffix}" for index in (0, 1))
        Image.open(resized).resize((320, 240), Image.NEAREST).save(resized)
        Image.open(cropped).crop((20, 0, 140, 120)).save(cropped)
    split = DatasetSplit(dataset, "train")
    assert [split[index].camera.fx for index in range(3)] == [120, 60, 60]
    assert split.camera.width == 160


def test_every_marker_of_missing_depth_becomes_zero(dataset):
    depth = np.full((120, 160), 2000, np.float32)
    depth[0, :4] = 0, np.nan, np.inf, 65535
    (dataset / "train/depth/0.png").unlink()
    Image.fromarray(depth).save(dataset / "train/depth/0.tif")
    example = DatasetSplit(dataset, "train")[0]
    assert example.depth[0, :5].tolist() == [0, 0, 0, 0, 2]
    assert example.valid_depth_mask.sum() == depth.size - 4


def test_class_names_stay_strings(dataset):
    shutil.rmtree(dataset / "train/depth")
    (dataset / "dataset.yaml").write_text("classes: [on, no, 007, null]")
    assert DatasetSplit(dataset, "train").classes == ["on", "no", "007", "null"]


def test_without_val_the_end_of_train_is_held_out(dataset):
    shutil.rmtree(dataset / "val")
    train, val = open_train_and_val(dataset)
    assert [path.stem for path in train.image_paths] == list("012345")
    assert [path.stem for path in val.image_paths] == list("67")
    assert open_split(dataset, "val").image_paths == val.image_paths


def test_without_train_the_end_of_val_is_held_out(dataset):
    shutil.rmtree(dataset / "train")
    train, val = open_train_and_val(dataset)
    assert (len(train), len(val), len(open_split(dataset, "val"))) == (5, 1, 6)


def test_image_may_lack_either_kind_of_ground_truth(dataset, caplog):
    for path in ("depth/0.png", "labels/0.png", "depth/1.png", "labels/2.png"):
        (dataset / "train" / path).unlink()
    split = DatasetSplit(dataset, "train")
    kinds = [(example.depth is not None, example.labels is not None) for example in split]
    assert kinds[:4] == [(False, False), (False, True), (True, False), (True, True)]
    assert split.has_depth and split.validate_and_count_classes().all()
    assert "has no file for 2 of 8 images" in caplog.text


def write_label(path, value, shape=(120, 160)):
    cv2.imwrite(str(path), np.full(shape, value, np.uint8))


def set_extrinsics(**values):
    return lambda root: update_dataset_config(root, extrinsics=values)


def set_depth_scale(value):
    def edit(root):
        path = root / "dataset.yaml"
        path.write_text(path.read_text().replace("0.001", value))

    return edit


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (
            lambda root: (root / "train/depth/3.png").rename(root / "train/depth/03.png"),
            r"3\.jpg has no annotation file.*03\.png has no image",
        ),
        (lambda root: write_label(root / "train/labels/2.png", 9), r"2\.png has label 9"),
        (
            lambda root: write_label(root / "train/labels/2.png", 0, (5, 5)),
            "5×5, expected the aspect",
        ),
        (lambda root: write_label(root / "train/labels/2.png", (1, 0, 0), (120, 160, 3)), "color"),
        (
            lambda root: (root / "train/depth/2.png").write_text("?"),
            "corrupt or truncated image",
        ),
        (lambda root: (root / "dataset.yaml").write_text("classes: [a, b]"), "depth needs camera"),
        (lambda root: (root / "dataset.yaml").write_text("clases: []"), "clases"),
        (lambda root: (root / "dataset.yaml").write_text("a: [b"), "not valid YAML"),
        (set_extrinsics(camera_pitch=0.3), "camera_height is missing"),
        (set_extrinsics(camera_height=0.001), "camera_height is 0.001, expected"),
        (set_extrinsics(camera_height=0.5, camera_pitch=20), "extrinsics.camera_pitch"),
        (set_depth_scale("1"), "depth_scale 1 puts the median depth .* at 29.. m"),
        (set_depth_scale("0.000001"), "depth_scale 1e-06 puts"),
        (lambda root: shutil.rmtree(root / "train/images"), "no images in"),
    ],
)
def test_invalid_dataset_raises(dataset, corrupt, expected_message):
    corrupt(dataset)
    with pytest.raises(PerceptionError, match=expected_message):
        DatasetSplit(dataset, "train").validate_and_count_classes()


def test_filter_tasks_drops_labels_of_other_classes(dataset):
    split = DatasetSplit(dataset, "test")
    swapped = ModelSpec(classes=["ball", "wall"], training_camera=split.camera)
    assert split.filter_tasks(swapped)[0].labels is None
    with pytest.raises(PerceptionError, match="not the model's"):
        split.filter_tasks(swapped.replace(training_camera=None))
    shutil.rmtree(dataset / "test/labels")
    with pytest.raises(PerceptionError, match=r"predicts only labels, and .* only depth"):
        DatasetSplit(dataset, "test").filter_tasks(swapped.replace(training_camera=None))


def test_corrupt_image_does_not_affect_another_split(dataset):
    before = DatasetSplit(dataset, "test")[0].camera
    (dataset / "train/images/0.jpg").write_text("?")
    assert DatasetSplit(dataset, "test")[0].camera == before


def test_principal_point_follows_border_and_scale(dataset):
    update_dataset_config(dataset, camera={"fx": 60, "fy": 61, "cx": 70, "cy": 50}, border=4)
    resized, cropped = (dataset / f"train/images/{index}.jpg" for index in (0, 1))
    Image.open(resized).resize((320, 240)).save(resized)
    Image.open(cropped).crop((20, 0, 140, 120)).save(cropped)
    split = DatasetSplit(dataset, "train", annotations=())
    cameras = [split[index].camera_model for index in range(3)]
    assert [(*camera.size, camera.fy, camera.cx, camera.cy) for camera in cameras] == [
        (304, 224, 122, 132.5, 92.5),
        (112, 112, 61, 55.5, 55.5),
        (152, 112, 61, 66, 46),
    ]


@pytest.mark.parametrize("pitch", [0.3, np.pi / 2])
def test_overrides_replace_only_their_own_fields(dataset, pitch):
    def get_extrinsics(**overrides):
        split = DatasetSplit(dataset, "val").override_extrinsics(CameraPoseOverrides(**overrides))
        return split[0].context.extrinsics

    assert get_extrinsics() is None
    with pytest.raises(PerceptionError, match="camera_pitch needs camera_height"):
        get_extrinsics(camera_pitch=0.1)
    pose = {"height": 0.5, "pitch": pitch, "roll": -0.1, "yaw": 2.0, "x": 0.2, "y": 0.1}
    update_dataset_config(dataset, extrinsics={f"camera_{name}": pose[name] for name in pose})
    assert get_extrinsics() == CameraExtrinsics.from_angles(**pose)
    expected = CameraExtrinsics.from_angles(**pose | {"height": 0.8})
    assert get_extrinsics(camera_height=0.8).matrix == pytest.approx(expected.matrix, abs=1e-9)
    assert get_extrinsics(camera_height=0) is None


def test_binary_masks_of_0_and_255_are_rejected(dataset):
    rewrite_files(dataset, "labels", lambda labels: Image.fromarray(labels * np.uint8(255)))
    with pytest.raises(PerceptionError, match="class 'ball' has no pixels"):
        DatasetSplit(dataset, "train").validate_and_count_classes()


def convert_to_gray_palette(values):
    """Store the gray levels in a palette, in descending order, as a PNG optimizer may."""
    grays, indices = np.unique(values, return_inverse=True)
    image = Image.fromarray((len(grays) - 1 - indices).reshape(values.shape).astype(np.uint8))
    image.putpalette(grays[::-1].repeat(3).astype(np.uint8).tobytes())
    return image


def test_gray_palette_gives_the_gray_values(dataset):
    expected = DatasetSplit(dataset, "train")[0]
    rewrite_files(dataset, "labels", convert_to_gray_palette)
    rewrite_files(dataset, "depth", lambda depth: convert_to_gray_palette(depth // 20))
    update_dataset_config(dataset, depth_scale=0.02)
    example = DatasetSplit(dataset, "train")[0]
    assert np.array_equal(example.labels, expected.labels)
    assert np.abs(example.depth - expected.depth).max() < 0.021


@pytest.mark.parametrize(
    ("convert", "classes"),
    [
        (lambda labels: convert_to_gray_palette(labels * np.uint8(255)), ["wall", "ball"]),
        (lambda labels: Image.fromarray(labels > 0), ["wall", "ball", "door"]),
    ],
)
def test_ambiguous_white_is_rejected(dataset, convert, classes):
    rewrite_files(dataset, "labels", convert)
    update_dataset_config(dataset, classes=classes)
    with pytest.raises(PerceptionError, match="black and white"):
        DatasetSplit(dataset, "train")[0]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1)])
def test_exif_orientation_turns_image_and_ground_truth(dataset, suffix, orientation, turns):
    expected, exif = DatasetSplit(dataset, "train")[0], Image.Exif()
    exif[0x0112] = orientation
    for path in list(dataset.glob("train/*/0.*")):
        image = Image.fromarray(np.rot90(np.asarray(Image.open(path)), turns))
        path.unlink()
        new_suffix = suffix if path.parent.name == "images" else ".png"
        image.save(path.with_suffix(new_suffix), exif=exif, lossless=True)
    example = DatasetSplit(dataset, "train")[0]
    for name in ("rgb", "labels", "depth"):
        assert np.array_equal(getattr(example, name), getattr(expected, name)), name


def test_rolled_dataset_is_upright_for_training(dataset):
    stored = DatasetSplit(dataset, "train")[0]
    update_dataset_config(dataset, extrinsics={"camera_height": 1, "camera_roll": -np.pi / 2})
    split = DatasetSplit(dataset, "train")
    assert np.array_equal(split[0].labels, np.rot90(stored.labels))
    assert split[0].camera == split.camera and split.camera.width == 120
    assert split[0].context.extrinsics.matrix == pytest.approx(
        CameraExtrinsics.from_angles(1).matrix
    )


def test_focal_length_in_millimeters_is_rejected(dataset):
    update_dataset_config(dataset, camera={"fx": 3.6, "fy": 3.6})
    with pytest.raises(PerceptionError, match=r"dataset\.yaml: fx 3\.6 implies"):
        DatasetSplit(dataset, "train")[0]
