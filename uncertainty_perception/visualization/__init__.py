"""Panels and dashboards."""
