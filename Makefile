# Each target installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
ARM_FOLDER ?= $(CACHE)/nnjit-arm
WINDOWS_FOLDER ?= $(CACHE)/nnjit-windows
NEWEST_PYTHON ?= 3.15
LIBRARIES ?=
HAS_WINE := $(and $(shell command -v micromamba),$(filter amd64,$(shell dpkg --print-architecture 2>/dev/null)))
BIN := $(VENV)/bin
DEMO := run examples/digits/digits.onnx examples/digits/seven.png --labels examples/digits/labels.txt --top 3

.PHONY: demo test test-tools test-libraries test-random test-arm test-windows test-export test-lowest test-newest lint format bench

demo: $(VENV)/.with-nnjit
	$(BIN)/nnjit $(DEMO)

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -n $(WORKERS) $(ARGS)

test-tools: $(VENV)/.with-test
	NNJIT_SLOW=1 $(BIN)/python -m pytest -n $(WORKERS) tests/tools tests/fuzz tests/test_ray.py \
		tests/compiler/gpu/test_attention.py $(addprefix tests/compiler/gpu/test_persistent.py::test_,convolutions bytes a_gate) \
		tests/compiler/gpu/test_tensor_cores.py::test_every_tile_shape \
		tests/compat/test_install.py::test_the_quantisation_tools_write_the_same_models \
		tests/compat/test_pyarmnn.py::test_one_program_on_both_with_a_trained_model \
		tests/compiler/formats/onnx/test_node_tests.py::test_on_the_reference_backend $(ARGS)
	NNJIT_SLOW=1 $(BIN)/python -m pytest -n $(WORKERS) $(addprefix tests/compiler/gpu/test_,architectures.py bounding.py decoding.py neighbours.py selection.py) \
		-k "emulator or compiles" $(ARGS)

# All of them take several GB, most of it PyTorch. LIBRARIES="magika or piper" chooses some.
test-libraries: $(VENV)/.with-test
	NNJIT_SLOW=1 $(BIN)/python -m pytest -s tests/compat/test_libraries.py -k "$(LIBRARIES)" $(ARGS)

test-random: $(VENV)/.with-test
	$(BIN)/python -m tests.random_graphs --seconds 60 --first 0

test-arm: $(VENV)/.with-test
	tests/arm/setup.sh "$(ARM_FOLDER)" $(BIN)/python
	NNJIT_ARM_FOLDER="$(ARM_FOLDER)" $(BIN)/python -m pytest -n $(WORKERS) tests/arm tests/compiler/cpu tests/compiler/kernels -k "neon and not test_assembly" $(ARGS)

test-windows: $(BIN)/python
ifeq ($(HAS_WINE),)
	@echo "test-windows is skipped: it needs Debian on x86-64, and micromamba."
else
	tests/windows/setup.sh "$(WINDOWS_FOLDER)" $(BIN)/python
	NNJIT_WINDOWS_FOLDER="$(WINDOWS_FOLDER)" tests/windows/wine python -m pytest -n $(WORKERS) tests/windows tests/cases \
		-k "not (reference or cuda or opencl)" $(ARGS)
endif

# The other tests of exported libraries need only gcc, and are a part of `test`.
test-export: $(VENV)/.with-test
	tests/arm/setup.sh "$(ARM_FOLDER)" $(BIN)/python
	$(if $(HAS_WINE),tests/windows/setup.sh "$(WINDOWS_FOLDER)" $(BIN)/python)
	NNJIT_ARM_FOLDER="$(ARM_FOLDER)" $(if $(HAS_WINE),NNJIT_WINDOWS_FOLDER="$(WINDOWS_FOLDER)") \
		$(BIN)/python -m pytest -n $(WORKERS) tests/compiler/export tests/runtime/test_native_plugins.py -k "qemu or wine" $(ARGS)

# Between them, these tests use every dependency.
test-lowest: $(VENV)/lowest/.installed
	$(<D)/bin/python -m pytest -n $(WORKERS) tests/cases tests/cli tests/runtime/test_buffers.py tests/runtime/test_builder.py \
		tests/runtime/test_sources.py tests/compiler/formats/onnx/test_model.py tests/compiler/formats/onnx/test_schema.py \
		tests/compiler/formats/tflite/test_customs.py tests/compiler/gpu/test_nvrtc.py tests/compiler/gpu/test_runtime.py \
		-k "not (test_case and (cuda or opencl))" $(ARGS)

# The peers have no wheels for a new Python, and these tests need none.
ifeq ($(shell command -v micromamba),)
test-newest:
	@echo "test-newest is skipped: it needs micromamba."
else
test-newest: $(VENV)/python$(NEWEST_PYTHON)/.installed
	$(<D)/bin/nnjit $(DEMO)
	$(<D)/bin/python -m pytest -n $(WORKERS) tests/cases tests/runtime/test_background.py tests/runtime/test_buffers.py \
		tests/runtime/test_process.py tests/runtime/test_running.py -k "not (reference or cuda or opencl)" $(ARGS)
endif

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.with-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-nnjit: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

# Ray is left out: pip searches for minutes among its own dependencies when the others are old.
$(VENV)/lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . $$($(PYTHON) tests/requirements.py --lowest cuda generate hub opencl test)
	@touch $@

$(VENV)/python$(NEWEST_PYTHON)/.installed: pyproject.toml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(@D)/bin/python -m pip install --quiet --root-user-action=ignore --only-binary=:all: --editable . pytest pytest-timeout pytest-xdist
	@touch $@
