"""Saving the frames that a model finds hard, as a dataset."""
