"""Making a dataset from a recording and the labels that an annotation tool exported for it."""

from pathlib import Path

from tqdm import tqdm

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.filesystem import create_directory_atomically
from uncertainty_perception.core.frame_context import FrameContext
from uncertainty_perception.core.resize import has_same_aspect_ratio
from uncertainty_perception.data.cvat_masks import open_mask_export
from uncertainty_perception.data.dataset import DatasetSplit
from uncertainty_perception.data.dataset_writer import DatasetWriter, encode_map
from uncertainty_perception.io.image_files import read_image


def import_labels(recording: Path, export_path: Path, output_directory: Path) -> dict[str, int]:
    """Write the images of `recording` that have labels, and return each split's image count."""
    split = DatasetSplit(recording, "train", ("depth",), needs_annotations=False)
    with (
        open_mask_export(export_path, split.config.classes) as export,
        create_directory_atomically(output_directory) as root,
    ):
        writer, files = DatasetWriter(root), {it.image.stem: it for it in split.files}
        for offset, name in enumerate(sorted(export.masks.keys() - files.keys())):
            message = f"the mask {name!r} has no image in {split.directory}"
            writer.skip_frame(len(files) + offset, PerceptionError(message))
        for index, (name, (image_path, depth_path, _)) in enumerate(tqdm(files.items(), delay=1)):
            if (
                name not in export.masks
                or (labels := export.read_labels(name)).min() == IGNORE_INDEX
            ):
                continue
            shape = read_image(image_path, split.config.bit_depth).shape
            if not has_same_aspect_ratio(labels.shape, shape):
                raise PerceptionError(
                    f"the mask {name!r} is {labels.shape[1]}×{labels.shape[0]}, expected the "
                    f"aspect ratio of its image, {shape[1]}×{shape[0]}"
                )
            writer.write_file(index, "images", image_path.read_bytes())
            writer.write_file(index, "labels", encode_map(labels))
            if depth_path:
                writer.write_file(index, "depth", depth_path.read_bytes())
            # The gaps between the splits then count in frames.
            writer.add_frame(index, FrameContext(timestamp=index))
        config = split.config.replace(classes=export.classes).to_dict()
        return writer.finish(config, export_path, "masks")
