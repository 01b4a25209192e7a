PYTHON ?= python3
BIN := .venv/bin
# A command to put in front of everything that starts Flower or Ray, such as a network sandbox.
SANDBOX ?=

.PHONY: demo test test-slow lint install

demo: install
	$(SANDBOX) $(BIN)/python run_sim.py

test: install
	$(SANDBOX) $(BIN)/python -m pytest -n 2 -m 'not slow'

# Some slow tests also run on Flower 1.39, whose wire is gRPC.
test-slow: install .venv/flower-1.39
	$(SANDBOX) $(BIN)/python -m pytest -n 2 -m 'slow and not each_flower'
	$(SANDBOX) $(BIN)/python -m pytest -m each_flower
	PYTHONPATH=$(CURDIR)/.venv/flower-1.39 $(SANDBOX) $(BIN)/python -m pytest -m each_flower

.venv/flower-1.39: | install
	$(BIN)/python -m pip install --no-deps --target $@ 'flwr==1.39.*'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"fedflower needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
