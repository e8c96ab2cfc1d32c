import numpy as np
import pytest

torch = pytest.importorskip("torch")

from uncertainty_perception.evaluation.pixel_sampling import get_mixed_cells
from uncertainty_perception.model_format.spec import Architecture
from uncertainty_perception.networks.decoders import resize_bilinear
from uncertainty_perception.networks.upsampler import Upsampler, upsample_cells


@pytest.mark.parametrize("stride", [4, 8, 16])
def test_untrained_upsampler_approximates_bilinear_interpolation(stride):
    torch.manual_seed(0)
    upsampler = Upsampler(Architecture(channels=8, stride=stride, upsampler_width=8))
    features, images = torch.randn(2, 8, 5, 7), torch.randn(2, 3, 5 * stride, 7 * stride)
    cells = torch.rand(2, 6, 5, 7).softmax(1)
    maps = upsample_cells(cells, upsampler(features, images))
    expected = resize_bilinear(cells, (5 * stride // 2, 7 * stride // 2))
    assert (maps - expected).abs().max() < 0.02
    assert torch.allclose(maps.sum(1), torch.ones(1), atol=1e-5)


def test_upsampler_learns_an_edge_within_a_cell():
    """The cells alone do not say where the edge is, so the upsampler must read the image."""
    torch.manual_seed(0)
    upsampler = Upsampler(Architecture(channels=4, stride=8, upsampler_width=16))
    cells = torch.tensor([1.0, 1.0, 0.0]).expand(5, 1, 2, 3)
    targets = (torch.arange(12) < torch.arange(4, 9).view(5, 1, 1, 1)).float().expand(5, 1, 8, 12)
    images = torch.nn.functional.interpolate(targets, scale_factor=2).expand(-1, 3, -1, -1)
    optimizer = torch.optim.Adam(upsampler.parameters(), 0.02)
    for _ in range(100):
        maps = upsample_cells(cells, upsampler(cells.expand(-1, 4, -1, -1), images))
        optimizer.zero_grad()
        (maps - targets).square().mean().backward()
        optimizer.step()
    assert torch.equal(maps.round(), targets)


def test_evaluation_mixes_the_same_cells_as_the_graph():
    torch.manual_seed(0)
    cells, weights = torch.rand(1, 1, 3, 5), torch.randn(1, 3, 5, 16, 9).softmax(4)
    indices, mixture = get_mixed_cells((3, 5), weights[0].numpy(), np.ones((24, 40), bool))
    actual = (cells.numpy().ravel()[indices] * mixture).sum(0).reshape(24, 40)
    expected = upsample_cells(cells, weights)[0, 0].numpy()
    np.testing.assert_allclose(actual, expected.repeat(2, 0).repeat(2, 1), atol=1e-6)
