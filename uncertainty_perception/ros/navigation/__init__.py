"""Subscribers and outputs of navigation_node."""
