# Adds one camera under /uncertainty to stock Nav2. nav2.launch.py merges it into your parameters,
# and you can also merge it by hand: see docs/navigation.md. It has no anchors, which rcl rejects.

controller_server:
  ros__parameters:
    speed_limit_topic: speed_limit
    progress_checker:
      # A robot at `crawl` must pass this check, or Nav2 starts to spin and to back up.
      required_movement_radius: 0.15

local_costmap:
  local_costmap:
    ros__parameters:
      # Your other sensors' layers go first. Inflation stays last.
      plugins: [camera_layer, inflation_layer]
      # A layer of its own, merged by maximum, so that it cannot clear another sensor's marks.
      # `obstacles` has no floor, and repeats every remembered mark, also in the blind zone.
      # Rays end short of obstacle_max_range, or they would erase marks that are not restored.
      camera_layer:
        plugin: "nav2_costmap_2d::ObstacleLayer"
        combination_method: 1
        min_obstacle_height: -1.0
        max_obstacle_height: 1.5
        observation_sources: obstacles free_space
        obstacles:
          topic: /uncertainty/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -1.0
          max_obstacle_height: 1.5
          obstacle_max_range: 3.0
          # Only on Humble, which has no collision monitor to stop for a dead camera, add
          # expected_update_rate: 1.0. Later controllers would abort the goal.
        free_space:
          topic: /uncertainty/free_space
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -1.0
          max_obstacle_height: 100.0
          raytrace_max_range: 2.9
          raytrace_min_range: 0.0
      inflation_layer:
        plugin: "nav2_costmap_2d::InflationLayer"

global_costmap:
  global_costmap:
    ros__parameters:
      # Your other sensors' layers go first. Inflation stays last.
      plugins: [static_layer, camera_layer, inflation_layer]
      camera_layer:
        plugin: "nav2_costmap_2d::ObstacleLayer"
        combination_method: 1
        min_obstacle_height: -1.0
        max_obstacle_height: 1.5
        observation_sources: obstacles free_space
        obstacles:
          topic: /uncertainty/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -1.0
          max_obstacle_height: 1.5
          # Marks beyond 2 m can be provisional, and would close doors to the planner.
          obstacle_max_range: 2.0
        free_space:
          topic: /uncertainty/free_space
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -1.0
          max_obstacle_height: 100.0
          raytrace_max_range: 1.9
          raytrace_min_range: 0.0
      inflation_layer:
        plugin: "nav2_costmap_2d::InflationLayer"
      # navigation_node passes on the lower of its own limit and that on speed_limit_in.
      speed_filter:
        speed_limit_topic: /speed_limit_in

route_server:
  ros__parameters:
    AdjustSpeedLimit:
      speed_limit_topic: speed_limit_in

collision_monitor:
  ros__parameters:
    base_frame_id: base_link
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    # It stops the robot when a source has been silent for this many seconds.
    source_timeout: 1.0
    polygons: [ahead]
    ahead:
      type: polygon
      action_type: approach
      footprint_topic: local_costmap/published_footprint
      time_before_collision: 1.5
      simulation_time_step: 0.1
      min_points: 4
    observation_sources: [camera]
    camera:
      type: pointcloud
      topic: /uncertainty/obstacles
      min_height: -1.0
      max_height: 1.5
