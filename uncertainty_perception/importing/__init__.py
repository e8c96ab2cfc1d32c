"""Turning a user's own network into a model directory."""
