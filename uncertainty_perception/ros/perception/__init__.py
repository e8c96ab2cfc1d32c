"""Subscribers and outputs of perception_node."""
