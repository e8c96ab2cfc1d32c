# The defaults. Copy this file, and give the copy as params_file.

/**/perception_node:
  ros__parameters:
    # The model to run: a bundled model's name, or a model directory.
    model: indoor
    # MC-dropout samples per frame.
    samples: 10
    # Backend: tensorrt, cuda, torch or cpu. auto takes the first that starts.
    device: auto
    # Random seed of the dropout masks.
    seed: 0
    # Image transport: raw subscribes to image, compressed to image/compressed.
    image_transport: raw
    # Bits that the sensor fills in a 16-bit image, such as 12. 0 expects all 16.
    bit_depth: 0
    # Size of the maps: native is the network's, and image the camera's.
    output_size: native
    # The most CPU threads to use. 0 is one for each core, up to four.
    thread_count: 0
    # The most frames to process per second. 0 is no limit.
    max_rate: 0.0
    # Where to save frames around alerts and uncertain ones. Empty saves none.
    record_directory: ""
    # Megabytes that the recording may take. Its oldest frames then make room.
    record_quota_mb: 1000.0
    # Configure and activate the node without a lifecycle manager.
    autostart: true

    # These take effect in navigation_node too, and may be given to either node.

    # Height of the camera above the floor, in meters. 0 reads its pose from TF.
    camera_height: 0.0
    # Offset of the camera ahead of base_frame, in meters.
    camera_x: 0.0
    # Offset of the camera left of base_frame, in meters.
    camera_y: 0.0
    # Roll of the camera in radians, clockwise as seen from behind.
    camera_roll: 0.0
    # Pitch of the camera in radians, down from level.
    camera_pitch: 0.0
    # Yaw of the camera in radians, to the left.
    camera_yaw: 0.0
    # The robot's level, x-forward TF frame.
    base_frame: base_link
    # Height of base_frame above the floor, in meters.
    base_height: 0.0
    # The TF frame of the robot's odometry.
    odom_frame: odom
    # Names of the classes that the robot can drive on.
    floor_classes: [floor, floor_mat, road, pavement]
    # Largest unexplained factor between the network's depth and an anchor's.
    max_scale: 1.8
    # Seconds of disagreement with the floor or a sensor that raise not_sure.
    floor_time: 2.0

/**/monitor_node:
  ros__parameters:
    # Shift score above which a frame is out of distribution.
    shift_limit: 1.0
    # N: not_sure rises when N of the last 2N-1 frames exceed shift_limit.
    trigger_frames: 2
    # Seconds with a shift score at shift_limit that raise not_sure.
    drift_time: 2.0
    # Seconds of in-distribution frames that clear not_sure.
    release_time: 0.5
    # Seconds without a frame that raise not_sure.
    timeout: 0.6
    # Seconds between a result's stamp and now that raise not_sure. 0 disables it.
    max_age: 0.6
    # Seconds of identical images that raise not_sure. 0 disables it.
    freeze_time: 0.6

/**/navigation_node:
  ros__parameters:
    # Height in meters above which nothing is marked.
    robot_height: 1.5
    # Range in meters of obstacles, free_space, scan and occupancy.
    max_range: 8.0
    # Confidence below which a label counts as uncertain.
    min_confidence: 0.5
    # Seconds after an obstacle was last seen during which it is not cleared.
    hold_time: 0.5
    # Seconds without a frame's maps that raise not_sure.
    timeout: 1.0
    # Speed limit in percent while not_sure is true.
    crawl: 10.0
    # Number of cameras that must vote before the speed limit exceeds crawl.
    cameras: 1
