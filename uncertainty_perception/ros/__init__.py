"""The ROS 2 nodes. This is the only package that imports rclpy."""
