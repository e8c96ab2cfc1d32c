"""Queries of the CUDA driver itself, because importing torch would take seconds."""

import ctypes

DRIVER_LIBRARY = "libcuda.so.1"
# Values of the driver's CUdevice_attribute.
CLOCK_RATE_KHZ, MULTIPROCESSOR_COUNT, COMPUTE_CAPABILITY_MAJOR = 13, 16, 75
MIN_TENSOR_CORE_CAPABILITY = 7


def has_gpu() -> bool:
    try:
        return ctypes.CDLL(DRIVER_LIBRARY).cuInit(0) == 0
    except OSError:
        return False


def get_gpu_clock_sum_ghz() -> float:
    """Return the first GPU's multiprocessor count times its clock, or 0 without tensor cores."""
    if not has_gpu() or _get_attribute(COMPUTE_CAPABILITY_MAJOR) < MIN_TENSOR_CORE_CAPABILITY:
        return 0.0
    return _get_attribute(MULTIPROCESSOR_COUNT) * _get_attribute(CLOCK_RATE_KHZ) / 1e6


def _get_attribute(attribute: int) -> int:
    value = ctypes.c_int()
    ctypes.CDLL(DRIVER_LIBRARY).cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)
    return value.value
