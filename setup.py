from glob import glob
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = "uncertainty_perception"
ABOUT = ElementTree.parse("package.xml").getroot()
NODES = ("perception_node", "monitor_node", "navigation_node", "replay_node", "brake_node")

# Community wheels of the real rclpy. They must never be installed over a ROS installation.
ROS_WHEELS = [
    f"ros-jazzy-{package}; platform_machine == 'x86_64' and sys_platform == 'linux'"
    for package in (
        "rclpy[fastrtps]",
        "diagnostic-msgs",
        "geometry-msgs",
        "nav-msgs",
        "sensor-msgs",
        "std-msgs",
        "visualization-msgs",
    )
]
WITHOUT_ROS = [*ROS_WHEELS, "opencv-python-headless>=4.5", "rosbags>=0.11.11,<0.12", "scikit-image"]
HUB = ["huggingface_hub", "safetensors"]  # the large models download their backbone on first use
REPORTS = ["jinja2", "matplotlib>=3.4", "scipy"]

setup(
    name=NAME,
    version=ABOUT.findtext("version"),
    description=ABOUT.findtext("description"),
    license=ABOUT.findtext("license"),
    python_requires=">=3.10",  # ROS 2 Humble and JetPack 6
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={NAME: ["py.typed", "models/*/*", "ros/*.xml", "evaluation/templates/*.html"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.launch.py")),
        (f"share/{NAME}/config", glob("config/*")),
    ],
    # OpenCV and ONNX Runtime are extras, so that no install replaces a Jetson's own builds.
    install_requires=[
        "click>=8",
        "numpy>=1.21",
        "pillow",
        "pydantic>=1.8",
        "pyyaml",
        "threadpoolctl>=3",
        "tqdm",
    ],
    extras_require={
        "standalone": [*WITHOUT_ROS, *HUB, *REPORTS, "onnxruntime>=1.19"],
        "gpu": [*WITHOUT_ROS, *HUB, *REPORTS, "onnxruntime-gpu[cuda,cudnn]>=1.21"],
        "train": ["torch>=2.6", "timm>=1.0.9", "onnx", "onnxscript", "safetensors", *REPORTS],
        # The message generators need catkin_pkg.
        "test": ["pytest", "pytest-xdist", "catkin_pkg", "hypothesis", "psutil", "scikit-learn"],
        # The two must have one version, and the bindings have no later one.
        "tensorrt-test": [f"tensorrt-rtx-cu13-{part}==1.7.1.116" for part in ("libs", "bindings")],
        "lint": ["ruff", "mypy", "import-linter", "types-PyYAML", "types-tqdm"],
    },
    entry_points={
        "console_scripts": [
            f"uncertainty-perception = {NAME}.cli.main:main",
            *(f"{node} = {NAME}.ros.{node}:main" for node in NODES),
        ]
    },
    zip_safe=False,
)
