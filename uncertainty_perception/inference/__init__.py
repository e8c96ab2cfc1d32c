"""Calibrated prediction from an image, with shift adjustment and range fusion."""
