"""Builds the message types in interfaces/, which have no wheels, with the wheels' own generators.

Usage: python build_interfaces.py DIR. Then put DIR on PYTHONPATH and LD_LIBRARY_PATH.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
from rosidl_generator_c.cli import GenerateC
from rosidl_generator_py.cli import GeneratePython
from rosidl_typesupport_c.cli import GenerateCTypesupport
from rosidl_typesupport_fastrtps_c.cli import GenerateFastRTPSCTypesupport
from rosidl_typesupport_introspection_c.cli import GenerateIntrospectionCTypesupport

PREFIX = Path(sys.prefix)
TYPE_SUPPORTS = ("c", "fastrtps_c", "introspection_c")
LIBRARIES = [
    *("fastcdr", "rosidl_runtime_c", "rcutils", "rosidl_typesupport_c"),
    *("rosidl_typesupport_fastrtps_c", "rosidl_typesupport_introspection_c"),
    *(
        f"{package}__rosidl_{part}"
        for package in ("builtin_interfaces", "std_msgs", "geometry_msgs")
        for part in (
            "generator_c",
            "generator_py",
            *(f"typesupport_{suffix}" for suffix in TYPE_SUPPORTS),
        )
    ),
]


def build_package(package_directory, output_directory):
    name, generated_directory = package_directory.name, output_directory / package_directory.name
    files = [
        f"{package_directory}:msg/{path.name}"
        for path in sorted(package_directory.glob("msg/*.msg"))
    ]
    dispatcher, *type_supports = (f"rosidl_typesupport_{suffix}" for suffix in TYPE_SUPPORTS)
    # Not `rosidl generate`: the wheels register each generator twice, which it refuses.
    for generator in (
        GenerateC("c"),
        GeneratePython("py", typesupport_implementations=[dispatcher]),
        GenerateCTypesupport("c", typesupport_implementations=type_supports),
        GenerateFastRTPSCTypesupport("fastrtps_c"),
        GenerateIntrospectionCTypesupport("introspection_c"),
    ):
        generator.generate(name, files, [PREFIX / "share"], generated_directory)
    includes = [output_directory, PREFIX / "include", *(PREFIX / "include").iterdir()]
    includes += [sysconfig.get_path("include"), np.get_include()]
    library = generated_directory / f"{name}_s__rosidl_typesupport_c.so"
    command = ["gcc", "-shared", "-fPIC", "-w", "-o", library, *generated_directory.rglob("*.c")]
    command += [
        *generated_directory.rglob("*.cpp"),
        *(f"-I{path}" for path in includes),
        f"-L{PREFIX}/lib",
    ]
    subprocess.run(
        [*command, *(f"-l{dependency}" for dependency in LIBRARIES), "-lstdc++"], check=True
    )
    for type_support in type_supports:  # the library names that the middleware loads
        (output_directory / f"lib{name}__{type_support}.so").symlink_to(library)


if __name__ == "__main__":
    os.environ["AMENT_PREFIX_PATH"] = str(PREFIX)
    for package_directory in sorted((Path(__file__).resolve().parents[1] / "interfaces").iterdir()):
        build_package(package_directory, Path(sys.argv[1]).resolve())
