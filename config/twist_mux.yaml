# Stops the robot while not_sure is true. nav2.launch.py applies it with twist_mux:=true, and
# routes Nav2 to cmd_vel_nav_checked. See docs/navigation.md.

twist_mux:
  ros__parameters:
    # The message type of Nav2: false up to Jazzy, true from Kilted. nav2.launch.py sets it.
    use_stamped: false
    topics:
      navigation:
        topic: cmd_vel_nav_checked
        timeout: 0.5
        priority: 10
      # brake_node's zero velocity, which the lock lets through.
      brake:
        topic: cmd_vel_brake
        timeout: 0.15
        priority: 60
      keyboard:
        topic: key_vel
        timeout: 0.5
        priority: 90
      joystick:
        topic: joy_vel
        timeout: 0.5
        priority: 100
    locks:
      # One lock per camera. Its priority is below teleoperation, so an operator can still drive.
      not_sure:
        topic: /uncertainty/not_sure
        # It also locks after this many seconds without a message from monitor_node.
        timeout: 0.5
        priority: 50
