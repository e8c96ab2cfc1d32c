"""Evaluating a model against ground truth."""
