"""Obstacles, occupancy and speed limits. Independent of ROS: the caller supplies the time."""
