"""Utilities that all nodes share."""
