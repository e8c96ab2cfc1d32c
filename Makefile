BIN := .venv/bin
INSTALL := $(BIN)/pip install

ifdef ROS_DISTRO
# A sourced ROS installation is used as it is: the rclpy wheels must not go on top of it.
PYTHON ?= python3
VENV_OPTIONS := --system-site-packages
absent = $(shell $(PYTHON) -c "import $(1)" 2>/dev/null || echo $(2))
RUNTIME = -e . rosbags scikit-image $(call absent,cv2,opencv-python-headless) $(call absent,onnxruntime,onnxruntime)
# Debian's OpenCV is built against Debian's NumPy, so that version has to stay.
PIP_OPTIONS := "numpy==$(shell $(PYTHON) -c 'import numpy; print(numpy.__version__)')"
# launch_pytest does not load in a later one.
PYTEST := "pytest<8.4"
else
# ONNX Runtime and rclpy have no wheels for Python 3.15.
PYTHON ?= $(shell command -v python$(file <.python-version) || echo python3)
RUNTIME := -e ".[standalone]"
# The tests build the message types that have no wheels.
INTERFACES := $(CURDIR)/.venv/interfaces
WITH_INTERFACES := PYTHONPATH="$(INTERFACES)$${PYTHONPATH:+:$$PYTHONPATH}" \
	LD_LIBRARY_PATH="$(INTERFACES)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"
endif

.PHONY: demo test test-unit setup lint

demo: .venv/runtime.done
	$(BIN)/uncertainty-perception demo $(ARGS)

test: setup $(if $(INTERFACES),.venv/interfaces.done)
	$(WITH_INTERFACES) $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-unit: setup
	$(BIN)/python -m pytest test/unit $(ARGS)

setup: .venv/full.done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/runtime.done: setup.py
	$(PYTHON) -m venv $(VENV_OPTIONS) .venv
	$(INSTALL) $(PIP_OPTIONS) $(RUNTIME)
	touch $@

# imagecorruptions asks for a second build of OpenCV, which would replace the one in use.
.venv/full.done: .venv/runtime.done
	$(INSTALL) $(PIP_OPTIONS) -e ".[train,test,lint]" numba $(PYTEST)
	$(INSTALL) --no-deps imagecorruptions-imaug
	touch $@

# Where this fails, for want of gcc or of the rclpy wheels, the tests of those types skip.
.venv/interfaces.done: .venv/full.done test/support/build_interfaces.py $(wildcard test/interfaces/*/*/*)
	rm -rf "$(INTERFACES)"
	$(BIN)/python test/support/build_interfaces.py "$(INTERFACES)" >.venv/interfaces.log 2>&1 && touch $@ \
		|| { tail -n 3 .venv/interfaces.log; rm -rf "$(INTERFACES)"; }
