"""Fitting of calibration parameters and shift baselines. Requires SciPy, but not torch."""
