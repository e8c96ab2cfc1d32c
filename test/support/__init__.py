"""Synthetic data, the ROS harness and other helpers that tests share."""
