PYTHON ?= python3
VENV := .venv
BENCH_VENV := .venv-bench
OPENMPI_VENV := .venv-openmpi
ARM := build/arm
# Which tests `make test-arm` runs, as CTest's options. Empty means all, which takes hours.
ARM_TESTS ?= -L platform
# The environment's own cmake and mpiexec come first.
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
INSTALL := -m pip install --quiet --disable-pip-version-check
# The tests cache bytecode of their own. The peers keep pip's, or their first calls could pay for it.
$(VENV)/%: INSTALL += --no-compile
CTEST := $(IN_VENV) ctest --parallel 2 --output-on-failure --no-tests=error

# An interpreter that has the peers already, for `make bench` without a network.
BENCH_PYTHON ?=
GPU_PYTHON := $(or $(BENCH_PYTHON),$(PYTHON))
HAS_GPU := import framework; raise SystemExit(not framework.is_compiled_with_cuda())

.PHONY: demo test test-install docs test-gpu test-arm test-openmpi lint fuzz bench bench-accuracy bench-gpu clean

demo: $(VENV)/.plot
	$(VENV)/bin/python -m framework demo --out build

test: $(VENV)/.dev $(VENV)/.paddlesci
	$(IN_VENV) cmake -S . -B build/ctest -DPYTHON="$(CURDIR)/$(VENV)/bin/python"
	$(CTEST) --test-dir build/ctest $(CTEST_FLAGS)

test-install:
	tests/install.sh $(PYTHON)

docs: $(VENV)/.docs
	$(IN_VENV) sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

# These two install nothing: PYTHON must have CuPy, and pytest or the peers built for CUDA.
test-gpu:
	$(PYTHON) -m pytest -q tests/cuda --gpu=real $(PYTEST_FLAGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(GPU_BENCH_FLAGS)

test-arm: $(VENV)/.dev $(ARM)/.installed
	$(IN_VENV) cmake -S . -B $(ARM)/ctest -DPYTHON="$(CURDIR)/$(ARM)/root/usr/bin/python" -DSLOWDOWN=20
	$(CTEST) --test-dir $(ARM)/ctest $(ARM_TESTS) $(CTEST_FLAGS)

# The parallel tests under the system's MPI. On Debian: apt-get install openmpi-bin.
test-openmpi: $(OPENMPI_VENV)/.system-mpi
	$(OPENMPI_VENV)/bin/python $(INSTALL) pytest
	$(OPENMPI_VENV)/bin/python -m pytest -q tests/legacy/parallel

lint: $(VENV)/.dev
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

fuzz: $(VENV)/.dev
	$(IN_VENV) python -m tests.fuzz --programs 20000
	$(IN_VENV) python -m tests.fuzz --programs 1000 --gpu emulated
	$(IN_VENV) python -m tests.fuzz.guards --programs 5000

bench: $(if $(BENCH_PYTHON),,$(BENCH_VENV)/.paddlesci)
	if $(GPU_PYTHON) -c '$(HAS_GPU)' 2>/dev/null; then $(MAKE) bench-gpu; fi
	$(or $(BENCH_PYTHON),PATH="$(CURDIR)/$(BENCH_VENV)/bin:$$PATH" python) -m benchmarks $(BENCH_FLAGS)
	$(if $(BENCH_FLAGS),,$(MAKE) bench-accuracy)

bench-accuracy: $(if $(BENCH_PYTHON),,$(BENCH_VENV)/.bench)
	$(or $(BENCH_PYTHON),$(BENCH_VENV)/bin/python) -m benchmarks.time_to_accuracy $(ACCURACY_FLAGS)

clean:
	rm -rf build dist *.egg-info $(VENV) $(BENCH_VENV) $(OPENMPI_VENV)

# Each stamp is named after the extra that it stands for, so the demo does not wait for the test tools.
$(VENV)/.plot $(VENV)/.dev $(VENV)/.docs $(BENCH_VENV)/.bench $(OPENMPI_VENV)/.system-mpi: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable ".[$(subst .,,$(@F))]"
	touch $@

$(VENV)/.paddlesci: $(VENV)/.dev
$(BENCH_VENV)/.paddlesci: $(BENCH_VENV)/.bench
$(VENV)/.paddlesci $(BENCH_VENV)/.paddlesci:
	$(@D)/bin/python $(INSTALL) --editable ".[paddlescience]"
	$(@D)/bin/python $(INSTALL) --no-deps paddlesci==1.4.0
	touch $@

$(ARM)/.installed: pyproject.toml $(wildcard tests/arm/*) | $(VENV)/.dev
	rm -rf $(ARM)
	tests/arm/install.sh $(VENV)/bin/python $(ARM)
	touch $@
