PYTHON ?= python3
VENV := .venv
BENCH_VENV := .venv-bench
# The environment's own cmake and mpiexec come first.
IN_VENV := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"

.PHONY: demo test lint fuzz bench clean

demo: $(VENV)/.plot
	$(VENV)/bin/python examples/beam.py --out build

test: $(VENV)/.dev
	$(IN_VENV) cmake -S . -B build/ctest -DPYTHON="$(CURDIR)/$(VENV)/bin/python"
	$(IN_VENV) ctest --test-dir build/ctest --parallel 2 --output-on-failure --no-tests=error $(CTEST_FLAGS)

lint: $(VENV)/.dev
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

fuzz: $(VENV)/.dev
	$(IN_VENV) python -m tests.fuzz --programs 20000

bench: $(BENCH_VENV)/.bench
	PATH="$(CURDIR)/$(BENCH_VENV)/bin:$$PATH" python -m benchmarks $(BENCH_FLAGS)

clean:
	rm -rf build dist *.egg-info $(VENV) $(BENCH_VENV)

# Each stamp is named after the extra that it stands for, so the demo does not wait for the test tools.
$(VENV)/.plot $(VENV)/.dev $(BENCH_VENV)/.bench: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$(subst .,,$(@F))]"
	touch $@
