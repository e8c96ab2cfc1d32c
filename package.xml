<?xml version="1.0"?>
<package format="3">
  <name>uncertainty_perception</name>
  <version>0.9.0</version>
  <description>Depth and segmentation from a camera, with calibrated uncertainty and a "not sure" signal.</description>
  <maintainer email="maintainers@example.com">The uncertainty_perception maintainers</maintainer>
  <license>Apache-2.0</license>

  <exec_depend>ament_index_python</exec_depend>
  <exec_depend>builtin_interfaces</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>nav_msgs</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>rosgraph_msgs</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>tf2_msgs</exec_depend>
  <exec_depend>visualization_msgs</exec_depend>

  <!-- Each serves one topic of navigation_node, which also runs without them.
       Rolling has no release of Nav2. -->
  <exec_depend condition="$ROS_DISTRO != rolling">nav2_msgs</exec_depend>
  <exec_depend>vision_msgs</exec_depend>

  <!-- ONNX Runtime comes from pip, since its build depends on the GPU: see docs/install.md. -->
  <exec_depend>python3-click</exec_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>python3-opencv</exec_depend>
  <exec_depend>python3-pil</exec_depend>
  <exec_depend>python3-pydantic</exec_depend>
  <exec_depend>python3-skimage</exec_depend>
  <exec_depend>python3-tqdm</exec_depend>
  <exec_depend>python3-yaml</exec_depend>

  <test_depend>cv_bridge</test_depend>
  <test_depend>launch_pytest</test_depend>
  <test_depend>lifecycle_msgs</test_depend>
  <test_depend>python3-hypothesis</test_depend>
  <test_depend>python3-psutil</test_depend>
  <test_depend>python3-pytest</test_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
