"""Random crops aligned to the feature grid, which give more training steps in the same time."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomCrops:
    """One crop per image of a batch. All sizes are (rows, columns) in cells of `grid`."""

    grid: tuple[int, int]
    size: tuple[int, int]
    corners: list[list[int]]

    @classmethod
    def sample(cls, count: int, grid: tuple[int, int], side_fraction: float) -> "RandomCrops":
        rows, columns = (max(round(side_fraction * cell_count), 1) for cell_count in grid)
        size = torch.tensor([rows, columns])
        max_corner = torch.tensor(grid) - size
        # Corners are drawn beyond the valid range and clamped, or the edges would be undersampled.
        corners = (torch.rand(count, 2) * (max_corner + size / 2) - size / 4).round().long()
        return cls(grid, (rows, columns), corners.clamp(min=0).minimum(max_corner).tolist())

    def __call__(self, maps: Tensor) -> Tensor:
        """Crop (N, ..., H, W) `maps`, whose size is any integer multiple of the grid's."""
        if self.size == self.grid:
            return maps
        scale, (rows, columns) = maps.shape[-2] // self.grid[0], self.size
        return torch.stack(
            [
                values.narrow(-2, scale * top, scale * rows).narrow(
                    -1, scale * left, scale * columns
                )
                for values, (top, left) in zip(maps, self.corners, strict=True)
            ]
        )
