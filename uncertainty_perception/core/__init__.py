"""Errors, validated configuration, files, resizing, and camera and robot geometry."""
