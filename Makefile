PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-aarch64 lint models conformance fuzz bench gpu-bundle

demo: .venv/.installed-check
	$(BIN)/relay-sparse inspect models/demo.tflite
	$(BIN)/relay-sparse run models/demo.tflite
	$(BIN)/relay-sparse bench models/demo.tflite

test: .venv/.installed-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

# Every opcode on Debian's oclgrind, which finds races; through nvcc too, and on a GPU, if present.
test-gpu: .venv/.installed-test
	@command -v oclgrind >/dev/null || { echo "This needs: apt-get install oclgrind" >&2; exit 1; }
	$(BIN)/python -m pytest -n 2 tests/gpu/opcodes.py $(ARGS)

# Needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-aarch64: .venv/.installed-test
	$(BIN)/python -m pytest -m aarch64 tests/aarch64 tests/driver/test_bundle.py $(ARGS)

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

models: .venv/.installed
	$(BIN)/python -m models.fetch $(ARGS)

conformance: .venv/.installed-test
	$(BIN)/python -m tests.conformance.run "$(or $(DIR),$(error usage: make conformance DIR=folder))" $(ARGS)

fuzz: .venv/.installed-test
	$(BIN)/python -m tests.conformance.fuzz
	$(BIN)/python -m tests.random_graphs $(ARGS)

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu-bundle: .venv/.installed-test
	$(BIN)/python -m models.fetch --no-convert 'face_detection_*' hand_landmark_full pose_detection
	$(BIN)/python -m benchmarks.gpu.bundle $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp records that the package, or the package with one extra, is installed.
.venv/.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.installed-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
