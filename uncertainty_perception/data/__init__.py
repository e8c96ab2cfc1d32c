"""Datasets, data augmentation and image corruptions."""
