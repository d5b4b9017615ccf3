PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH_VENV ?= .venv-torch$(TORCH)
# pip compiles nothing here, so without the cache each test process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-devices test-torch fuzz bench

demo: $(VENV)/installed-demo
	$(BIN)/python recipes/quickstart.py $(if $(TEXT),"$(TEXT)")

# Three workers keep two cores busy, since tests also wait for downloads and for other processes.
test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -q -n 3 --dist worksteal
	$(MAKE) test-devices

# The device-sensitive tests on tests/devices/backend.cpp. With no C++ compiler they are skipped,
# unless REQUIRE_SECOND_DEVICE is set.
test-devices: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --device second
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --device second-handles

# The tests on another torch, in a venv of its own: make test-torch TORCH=2.11.0 [ARGS=tests/modes]
test-torch: $(TORCH_VENV)/installed-torch$(TORCH)
	$(TORCH_VENV)/bin/python -m pytest -q $(or $(ARGS),-n 2 --dist worksteal)

# A long run of random life cycles: make fuzz [EXAMPLES=20000] [SEED=1] [DEVICE=second-handles]
fuzz: $(VENV)/installed-dev
	LIFECYCLE_EXAMPLES=$(or $(EXAMPLES),20000) LIFECYCLE_SEED=$(or $(SEED),1) \
		$(BIN)/python -m pytest -q tests/lifecycle --device $(or $(DEVICE),cpu)

# On a GPU: make bench DEVICE=cuda
bench: $(VENV)/installed-dev
	@set -e; for script in $(filter-out %/timing.py %/by_hand.py,$(wildcard benchmarks/*.py)); do \
		echo "== $$script"; $(BIN)/python $$script --device $(or $(DEVICE),cpu); done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[$*]"
	touch $@

$(TORCH_VENV)/installed-torch$(TORCH): pyproject.toml constraints.txt
	$(if $(TORCH),,$(error Name a version, as in: make test-torch TORCH=2.11.0))
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	rm -f $(@D)/installed-*
	sed 's/^torch==.*/torch==$(TORCH)/' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet -c $(@D)/constraints.txt -e ".[dev]"
	touch $@
