# Adapts nav2_bringup's parameters to a robot with odometry, but no map and no range sensor.
# nav2.launch.py applies it unless nav2_params_file is given.

bt_navigator:
  ros__parameters:
    global_frame: odom
    odom_topic: odom
    # Milliseconds. Inference can keep the processor busy for longer than the stock 20.
    default_server_timeout: 500

behavior_server:
  ros__parameters:
    global_frame: odom

controller_server:
  ros__parameters:
    FollowPath:
      # It turns toward the path before it drives, and so drives only where the camera looks.
      plugin: "nav2_regulated_pure_pursuit_controller::RegulatedPurePursuitController"
      desired_linear_vel: 0.5
      lookahead_dist: 0.45
      rotate_to_heading_min_angle: 0.6
      rotate_to_heading_angular_vel: 0.8

local_costmap:
  local_costmap:
    ros__parameters:
      plugins: [inflation_layer]

global_costmap:
  global_costmap:
    ros__parameters:
      global_frame: odom
      rolling_window: true
      width: 20
      height: 20
      track_unknown_space: false
      # A mark must reach the planner before the robot reaches the mark.
      update_frequency: 2.0
      plugins: [inflation_layer]
