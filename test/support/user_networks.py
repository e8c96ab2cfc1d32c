"""Small ONNX networks that solve the synthetic dataset, in the forms that users export."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

WIDTH, HEIGHT = 96, 72
MEAN, STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)[..., None, None]
IMAGE = f"float[1, 3, {HEIGHT}, {WIDTH}] image"
# Each defines `scores` from `redness`, which is positive on the ball and negative on the wall.
HEADS = {
    "logits": "wall = Neg(redness)\n scores = Concat<axis=1>(wall, redness)",
    "swapped": "wall = Neg(redness)\n scores = Concat<axis=1>(redness, wall)",
    "binary": "scores = Sigmoid(redness)",
    "metric": "ball = Sigmoid(redness)\n near = Mul(ball, two)\n scores = Sub(three, near)",
    "inverse": "ball = Sigmoid(redness)\n near = Mul(ball, three)\n scores = Add(near, three)",
}


def build_network(
    head="logits", image=IMAGE, before="x = Identity(image)", after=None, outputs=None, opset=13
):
    """`before` defines the NCHW tensor `x`, and `after` defines `outputs` from `scores`."""
    model = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": {opset}]>
        network ({image}) => ({outputs or "float[] result"}) {{
            {before}
            convolved = Conv<strides=[4, 4]>(x, first, first_bias)
            features = Relu(convolved)
            redness = Conv(features, second, second_bias)
            {HEADS[head]}
            {after or "result = Identity(scores)"}
        }}"""
    )
    first = np.random.default_rng(0).normal(0, 0.2, (8, 3, 4, 4))
    first[0] = np.array([1, -0.5, -0.5])[:, None, None] / 16
    constants = {
        "first": first,
        "first_bias": np.zeros(8),
        "second": 4 * np.eye(8)[:1, :, None, None],
        "second_bias": [-7],
        "two": 2,
        "three": 3,
    }
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(values, np.float32), name))
    return model


def save_network(path, **options):
    onnx.save(build_network(**options), path)
    return path
