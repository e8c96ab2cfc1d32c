"""What the launch files compute, in modules that need neither launch nor rclpy."""
