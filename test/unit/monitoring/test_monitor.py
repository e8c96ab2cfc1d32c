import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uncertainty_perception.data.camera_faults import CAMERA_FAULTS
from uncertainty_perception.inference.predictor import Predictor
from uncertainty_perception.monitoring.causes import Alert, Cause
from uncertainty_perception.monitoring.config import MonitorConfig
from uncertainty_perception.monitoring.monitor import Monitor
from uncertainty_perception.monitoring.repeat_detector import RepeatDetector
from uncertainty_perception.monitoring.scores import FrameScores

GOOD = FrameScores(0.7, 0.5, 1.0, 2.0, brightness=0.4, contrast=0.2, sharpness=0.5)
FRAMES = {
    ".": GOOD,
    "x": GOOD._replace(shift=1.5),
    "d": GOOD._replace(shift=3.0, brightness=0.02),
    "n": GOOD._replace(shift=math.nan),
    "o": GOOD,  # stale
    "r": GOOD,  # repeated
    "c": GOOD._replace(shift=3.0, brightness=0.0),  # covered, and so repeated
    " ": None,
}
SETTLED = "." * 6


def get_causes(script, loop=math.inf, **parameters):
    """Return the cause after each tenth of a second. The clock turns back every `loop` steps."""
    monitor, results = Monitor(MonitorConfig(**parameters)), []
    for step, letter in enumerate(script):
        now = step % loop * 0.1001
        if FRAMES[letter]:
            monitor.observe(FRAMES[letter], now, age=letter == "o", repeated=letter in "rc")
        monitor.tick(now)
        results.append(monitor.cause)
    return results


def get_states(script):
    return "".join("." if cause is None else "!" for cause in get_causes(script))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("..x...x..", "........."),
        ("xx......", ".!!!!!!."),
        ("x.x.x.x.", "..!!!!!!"),
        ("xx....x......", ".!!!!!!!!!!!."),
        ("n......", "!!!!!!."),
        ("       ......", ".....!!!!!!!."),
        ("    .    .", ".........."),
        ("o......", "!!!!!!."),
        ("rr.rr.rr.", "........."),
        ("rrrrrrr......", ".....!!!!!!!."),
    ],
)
def test_alert_triggers_and_releases(script, expected):
    assert get_states(SETTLED + script) == "!!!!!." + expected


def test_missing_frames_raise_not_sure():
    assert get_states(" " * 20) == "!" * 20
    assert get_causes(SETTLED + " " * 10)[-1] == Cause.NO_FRAMES


def test_cause_changes_only_when_frames_agree():
    assert set(get_causes(SETTLED + "xxdxdxdx")[7:]) == {Cause.UNFAMILIAR_SCENE}
    assert get_causes(SETTLED + "xxddd")[-1] is Cause.TOO_DARK
    assert len(set(get_causes(SETTLED + ("d" * 10 + "x" * 10) * 3)[7:])) == 1
    assert get_causes(SETTLED + "dd" + "x" * 25)[-1] == Cause.UNFAMILIAR_SCENE


def test_each_fault_has_its_own_cause():
    assert get_causes("." + "r" * 20)[-1] == Cause.FROZEN and None not in get_causes("." + "r" * 20)
    assert {*get_causes(SETTLED + "c" * 20)[7:]} == {Cause.TOO_DARK}
    assert {*get_causes("o          " * 4)} == {Cause.STALE_RESULT}
    assert get_causes("o" + " " * 40)[-1] == Cause.NO_FRAMES
    assert get_causes("or" * 5, max_age=0, freeze_time=0)[-1] is None


def get_alarms(shifts):
    """Return `not_sure` for each frame at 30 Hz, after one good second."""
    monitor, results = Monitor(MonitorConfig()), []
    for step, shift in enumerate([0.5] * 30 + list(shifts)):
        monitor.observe(GOOD._replace(shift=shift), step / 30)
        results.append(monitor.not_sure)
    return np.array(results[30:])


def test_slow_drift_raises_alert_below_threshold():
    drift = np.linspace(0.5, 1.0, 1800)
    results = get_alarms(drift)
    assert results[-1] and 0.95 < drift[results.argmax()] < 1
    assert not get_alarms([0.9] * 1800).any()


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
@pytest.mark.parametrize("level", [0.97, 1.0, 1.05])
def test_score_at_threshold_gives_one_alert(level, noise):
    results = get_alarms(np.random.default_rng(0).normal(level, noise, 3000))
    assert results[-1] and np.count_nonzero(np.diff(results, prepend=False)) == 1


@given(
    st.lists(st.floats(0, 5), max_size=100),
    st.floats(1.001, 1e6),
    st.integers(2, 500),
    st.floats(0, 0.95),
)
def test_fault_triggers_persists_and_clears_after_any_history(history, fault, frames, after):
    results = get_alarms(history + [fault] * frames + [after] * 62)[len(history) :]
    assert results[1 : frames + 15].all() and not results[-1]


@given(st.lists(st.tuples(st.floats(0.5, 1.2), st.floats(0, 0.3)), min_size=1, max_size=150))
def test_higher_shift_never_clears_alert(pairs):
    shifts, extras = np.transpose(pairs)
    assert (get_alarms(shifts + extras) >= get_alarms(shifts)).all()


@given(st.integers(2, 30))
def test_looping_clock_neither_alarms_nor_hides_timeout(loop):
    results = get_causes("." * 60 + " " * 13, loop)
    assert {*results[11:60]} == {None} and results[-1] == Cause.NO_FRAMES


@given(st.text(".....xdnorc ", max_size=80))
def test_only_consecutive_good_frames_clear_alert(script):
    results = get_states(script)
    for step, state in enumerate(results):
        if state == "." and results[step - 1] == "!":
            assert set(script[step - 5 : step + 1]) <= {*". r"} and script[step] == "."
        if script[: step + 1].endswith(("n", "o", "xx", "dd", "cc", " " * 6, "r" * 6)):
            assert state == "!"


@pytest.mark.parametrize("fault", CAMERA_FAULTS)
def test_cause_names_camera_fault(estimator, sample_image, fault):
    rgb = CAMERA_FAULTS[fault](sample_image)
    assert (
        fault
        in FrameScores.from_prediction(estimator(rgb), rgb, estimator.manifest.baseline)
        .diagnose_shift()
        .message
    )


def test_high_epistemic_uncertainty_alone_is_shift(estimator, sample_image):
    baseline = estimator.manifest.baseline
    baseline = baseline.replace(median_epistemic=baseline.median_epistemic / 10)
    predictor = Predictor(estimator.manifest.replace(baseline=baseline), estimator.backend, 10)
    assert (
        "dirty"
        in FrameScores.from_prediction(predictor(sample_image), sample_image, baseline)
        .diagnose_shift()
        .message
    )


def create_sure_monitor():
    monitor = Monitor(MonitorConfig())
    for step in range(10):
        monitor.observe(GOOD, step / 10)
    assert monitor.alert is None
    return monitor


@pytest.mark.parametrize(
    ("anchor", "cause"),
    [("ground_plane", Cause.FLOOR_DISAGREES), ("measured_depth", Cause.SENSOR_DISAGREES)],
)
def test_disagreement_raises_its_cause_while_it_lasts(anchor, cause):
    monitor = create_sure_monitor()
    monitor.observe(GOOD._replace(disagreement=anchor), 1.0)
    assert monitor.cause is cause
    monitor.observe(GOOD, 1.1)
    assert monitor.alert is None


def test_navigation_is_required_once_it_has_reported():
    monitor = create_sure_monitor()
    monitor.check_watchdogs(1.0, steady_time=100)
    assert monitor.alert is None
    monitor.observe_navigation("bad input", steady_time=100)
    assert monitor.alert == Alert(Cause.NAVIGATION_FAULT, "bad input")
    monitor.observe_navigation(None, steady_time=100)
    assert monitor.alert is None
    monitor.check_watchdogs(1.1, steady_time=101)
    assert monitor.cause is Cause.NAVIGATION_STOPPED


def test_stopped_clock_raises_alert_that_frames_do_not_clear():
    monitor = create_sure_monitor()
    for steady_time in range(5):
        monitor.check_watchdogs(1.0, steady_time)
        monitor.observe(GOOD, 1.0)
    assert monitor.cause is Cause.CLOCK_STOPPED


@pytest.mark.parametrize("cycle_length", [1, 2, 4, 32])
def test_cycle_of_old_images_is_repeated(cycle_length):
    detector, images = RepeatDetector(), np.zeros((cycle_length, 10_001), np.uint8)
    images[:, 5000] = np.arange(cycle_length)
    assert not any(detector.add_image(image.tobytes()) for image in images)
    assert all(detector.add_image(image.tobytes()) for image in images)
    assert not detector.add_image(images[0, :-1].tobytes() + b"1")
