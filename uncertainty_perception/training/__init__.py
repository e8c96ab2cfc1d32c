"""Optimization of network weights."""
