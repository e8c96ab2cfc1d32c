"""The checks of `doctor`. They read a snapshot of the ROS graph, and need no ROS themselves."""
