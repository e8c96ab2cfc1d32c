"""Scores a network against ground truth, to find its output's meaning and any wrong option."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import spearmanr
from torch import Tensor

from uncertainty_perception.core.constants import IGNORE_INDEX
from uncertainty_perception.core.errors import PerceptionError
from uncertainty_perception.core.resize import resize_nearest
from uncertainty_perception.data.dataset import Example
from uncertainty_perception.importing.config import DepthType, ImportConfig, Normalization
from uncertainty_perception.importing.output_formats import (
    DepthFormat,
    ScoreFormat,
    to_channels_first,
)
from uncertainty_perception.importing.tensor_selection import OutputTensor
from uncertainty_perception.importing.user_network import NetworkRunner, UserNetwork
from uncertainty_perception.inference.prediction import DEPTH_TOLERANCE

IMAGENET = ImportConfig().get_normalization()
USUAL_NORMALIZATIONS = (
    IMAGENET,
    Normalization((0, 0, 0), (1, 1, 1)),
    Normalization((0.5,) * 3, (0.5,) * 3),
    Normalization((0, 0, 0), (1 / 255,) * 3),
    Normalization(IMAGENET.mean, (1 / 255,) * 3, is_bgr=True),  # Caffe's
)
# Another normalization must gain this much accuracy, and this many standard errors.
MIN_GAIN, MIN_SIGNIFICANCE = 0.02, 2.5
# A channel stands for another class if it has this IoU with it, and this many times its own.
MIN_MATCHED_IOU, MIN_IOU_RATIO, MIN_REORDERING_GAIN = 0.3, 5, 0.1
MIN_MISPLACED_IOU = 0.6  # summed over such channels; one weak match may be of two similar classes
MIN_RANK_CORRELATION = 0.2
# Depth counts as metric within this factor of the truth, unless normalizing it gains this much δ1.
MAX_METRIC_RATIO, MAX_NORMALIZATION_GAIN, MAX_DECLARED_RATIO = 1.5, 0.1, 5.0
MIN_FAMILIAR_ERROR_RATIO = 0.95  # of the errors on images that it may have seen and on new ones
OVERRIDE_HINT = "--no-check imports it anyway"


class Scores(NamedTuple):
    """`accuracies` has each image's pixel accuracy in the best class order, or its δ1.

    `problem` says why the output cannot be what the options say, and is otherwise empty.
    """

    output_format: ScoreFormat | DepthFormat
    accuracies: np.ndarray
    problem: str = ""


class Scorer:
    """`classes` is empty for depth. `channel_order` is that of `ScoreFormat`."""

    def __init__(
        self,
        output: OutputTensor,
        classes: list[str],
        channel_order: tuple[int, ...],
        config: ImportConfig,
    ) -> None:
        self._output, self._config = output, config
        self._classes, self._channel_order = classes, channel_order

    def find_output_format(
        self, network: UserNetwork, examples: list[Example]
    ) -> ScoreFormat | DepthFormat:
        """Return what the output holds.

        Raises:
            PerceptionError: The scores show a wrong option, or an option is missing.
        """
        if not (labeled := [example for example in examples if self._has_target(example)]):
            return self._get_unscored_format(network, examples[0])
        scores = self.compute_scores(network, labeled)
        if self._config.check:
            self._check_normalization(network, labeled, scores)
            if scores.problem:
                raise PerceptionError(f"{scores.problem}; {OVERRIDE_HINT}")
        return scores.output_format

    def is_overfitted(
        self, network: UserNetwork, familiar: list[Example], held_out: list[Example]
    ) -> bool:
        """Return whether the network does better on `familiar`, or that cannot be measured."""
        groups = [[*filter(self._has_target, examples)] for examples in (familiar, held_out)]
        if not all(groups):
            return True
        first, second = (self.compute_scores(network, group).accuracies.mean() for group in groups)
        return bool(1 - first < MIN_FAMILIAR_ERROR_RATIO * (1 - second))

    def _has_target(self, example: Example) -> bool:
        target = self._get_target(example)
        return target is not None and bool((target != (IGNORE_INDEX if self._classes else 0)).any())

    def _get_target(self, example: Example) -> np.ndarray | None:
        target = example.labels if self._classes else example.get_valid_depth()
        return None if target is None else resize_nearest(target, self._output.size)

    def _get_unscored_format(
        self, network: UserNetwork, example: Example
    ) -> ScoreFormat | DepthFormat:
        if self._classes:
            values = self._predict(NetworkRunner(network, [self._output.tensor]), example)
            return ScoreFormat.detect(values, self._channel_order)
        if self._config.depth_type is None:
            raise PerceptionError(
                "without measured depth, the output's meaning is unknown: give --depth-type "
                "metric, relative or inverse"
            )
        return DepthFormat.create_unfitted(self._config.depth_type, self._config.depth_scale)

    def _predict(self, runner: NetworkRunner, example: Example) -> Tensor:
        return to_channels_first(torch.from_numpy(runner(example.rgb)[0]), self._output)

    def _check_normalization(
        self, network: UserNetwork, examples: list[Example], scores: Scores
    ) -> None:
        given = network.normalization
        alternatives = [given._replace(is_bgr=not given.is_bgr)]
        if not network.takes_integers:
            alternatives += [other for other in USUAL_NORMALIZATIONS if other != given]
        results = {
            other: self.compute_scores(replace(network, normalization=other), examples).accuracies
            for other in alternatives
        }
        best = max(results, key=lambda other: results[other].mean())
        gains = results[best] - scores.accuracies
        if gains.mean() > max(MIN_GAIN, MIN_SIGNIFICANCE * gains.std() / len(gains) ** 0.5):
            raise PerceptionError(
                f"the normalization seems wrong: {'accuracy' if self._classes else 'δ1'} is "
                f"{scores.accuracies.mean():.0%} with {given.format_options()}, and "
                f"{results[best].mean():.0%} with {best.format_options()}; {OVERRIDE_HINT}"
            )

    def compute_scores(self, network: UserNetwork, examples: list[Example]) -> Scores:
        runner = NetworkRunner(network, [self._output.tensor])
        outputs, targets, is_finite, score_format = [], [], True, ScoreFormat(False)
        for example in examples:
            values = self._predict(runner, example)
            is_finite &= bool(np.isfinite(values.numpy()).all())
            if self._classes:
                score_format = ScoreFormat.detect(values, self._channel_order)
                values = score_format.to_scores(values).max(1).indices
            outputs.append(values.squeeze())
            targets.append(np.asarray(self._get_target(example)))
        if not is_finite and network.normalization == self._config.get_normalization():
            raise PerceptionError(f"the output {self._output.name!r} is not finite")
        if not is_finite:
            return Scores(score_format, np.zeros(len(examples)))
        if self._classes:
            return Scores(score_format, *_score_labels(outputs, targets, self._classes))
        return _score_depth(outputs, targets, self._config.depth_type, self._config.depth_scale)


def _score_labels(
    outputs: list[Tensor], targets: list[np.ndarray], classes: list[str]
) -> tuple[np.ndarray, str]:
    count = len(classes)
    confusions = np.array(
        [
            np.bincount((count * labels.numpy() + target)[target < count], minlength=count**2)
            for labels, target in zip(outputs, targets, strict=True)
        ]
    ).reshape(-1, count, count)
    confusion = confusions.sum(0) / confusions.sum()
    channels, matches = linear_sum_assignment(confusion, maximize=True)
    accuracies = confusions[:, channels, matches].sum(1) / confusions.sum((1, 2))
    ious = confusion / (confusion.sum(0) + confusion.sum(1)[:, None] - confusion + 1e-9)
    matched_ious = ious[channels, matches]
    is_misplaced = matched_ious > np.maximum(MIN_MATCHED_IOU, MIN_IOU_RATIO * ious.diagonal())
    accuracy, best_accuracy = confusion.trace(), confusion[channels, matches].sum()
    if (
        matched_ious[is_misplaced].sum() > MIN_MISPLACED_IOU
        or best_accuracy - accuracy > MIN_REORDERING_GAIN
    ):
        channel = int((confusion[channels, matches] * (matches != channels)).argmax())
        return accuracies, (
            f"the class order seems wrong: what the network calls {classes[channel]!r} is labeled "
            f"{classes[matches[channel]]!r}, and accuracy is {accuracy:.0%}, or "
            f"{best_accuracy:.0%} in the best order. Give --classes in the network's order"
        )
    if accuracy <= confusion.sum(0).max() < 0.9:
        return accuracies, (
            f"the network labels {accuracy:.0%} of the pixels correctly, no more than a constant "
            "would: check --mean, --std, --size and --output"
        )
    return accuracies, ""


def _score_depth(
    outputs: list[Tensor], targets: list[np.ndarray], depth_type: DepthType | None, scale: float
) -> Scores:
    pairs = [
        (it.numpy()[truth > 0], truth[truth > 0])
        for it, truth in zip(outputs, targets, strict=True)
    ]
    values, depths = (np.concatenate(column) for column in zip(*pairs, strict=True))
    correlations = [
        spearmanr(first[:: len(first) // 2000 + 1], second[:: len(first) // 2000 + 1]).statistic
        for first, second in pairs
        if np.ptp(first) and np.ptp(second)
    ]
    correlation = float(np.median(np.nan_to_num(correlations or [0])))
    ratio = max(float(np.median(scale * values / depths)), 1e-9)

    def score_format(depth_format: DepthFormat) -> Scores:
        log_errors = (
            np.log(depth_format.to_depth(values).numpy()[target > 0] / target[target > 0])
            for values, target in zip(outputs, targets, strict=True)
        )
        accuracies = [np.mean(np.abs(errors) < np.log(DEPTH_TOLERANCE)) for errors in log_errors]
        return Scores(depth_format, np.array(accuracies))

    metric = score_format(DepthFormat.create_unfitted("metric", scale))
    relative_type: DepthType = "inverse" if correlation < 0 else "relative"
    if depth_type == "metric":
        scores = metric
    else:
        scores = score_format(
            DepthFormat.fit_relative(depth_type or relative_type, outputs, targets)
        )
        gain = scores.accuracies.mean() - metric.accuracies.mean()
        is_metric = correlation > 0 and abs(np.log(ratio)) < np.log(MAX_METRIC_RATIO)
        if depth_type is None and is_metric and gain < MAX_NORMALIZATION_GAIN:
            # The better score, so that no other normalization wins by counting as relative.
            scores = metric._replace(accuracies=(scores if gain > 0 else metric).accuracies)
    sign = -1 if (depth_type or relative_type) == "inverse" else 1
    if sign * correlation < MIN_RANK_CORRELATION:
        return scores._replace(
            problem=f"the output's rank correlation with the measured depth is {correlation:.2f}: "
            "check --depth-type, --mean, --std, --size and --output"
        )
    if depth_type == "metric" and abs(np.log(ratio)) > np.log(MAX_DECLARED_RATIO):
        return scores._replace(
            problem=f"the output is {ratio:.3g} times the measured depth: give --depth-scale "
            "in meters per unit, or --depth-type relative"
        )
    return scores
