"""The image's own spectrum, where blur, noise and compression show in any network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BLOCK_SIZE = 4  # input pixels along each side of a block
TERM_COUNT = BLOCK_SIZE**2 + 8
MIN_ENERGY = 1e-3


class BlockSpectrum(nn.Module):
    """The DCT of each block: all 16 terms of its brightness, and 4 of each color difference."""

    kernels: Tensor

    def __init__(self, cell_size: int) -> None:
        super().__init__()
        self._blocks_per_cell = cell_size // BLOCK_SIZE
        positions = torch.arange(BLOCK_SIZE)
        cosines = torch.cos(torch.pi * positions[:, None] * (positions + 0.5) / BLOCK_SIZE)
        patterns = torch.einsum("uy,vx->uvyx", cosines, cosines)
        colors = torch.tensor([[1.0, 1, 1], [1, 0, -1], [-1, 2, -1]]) / 255
        kernels = torch.einsum("kc,uvyx->kuvcyx", colors, patterns)
        kernels = torch.cat([kernels[0].flatten(0, 1), kernels[1:, :2, :2].flatten(0, 2)])
        self.register_buffer("kernels", kernels, persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Transform (N, 3, H, W) `pixels` from 0 to 255.

        Returns:
            The `TERM_COUNT` terms of each block, and for each cell each term's highest and lowest
            log energy in the frame. One cell cannot tell a plain surface from blur, but the
            frame's sharpest cell can.
        """
        terms = functional.conv2d(pixels, self.kernels, stride=BLOCK_SIZE)
        energies = (functional.avg_pool2d(terms * terms, self._blocks_per_cell) + MIN_ENERGY).log()
        extremes = torch.cat([energies.amax((2, 3), True), energies.amin((2, 3), True)], 1)
        return terms, extremes.expand(-1, -1, *energies.shape[2:])
