# Each target does its own set-up, given Python 3.11 or later and a C++ compiler.
# PYTHON and CXX name them, and PYTEST_ARGS goes to pytest.

IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
ifndef PYTHON
PYTHON := $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name $(IS_RECENT) && echo $$name && exit; done; echo python3)
endif
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
# The folder is listed so that removing a file rebuilds too.
NATIVE := csrc $(wildcard csrc/* csrc/*/* src/tilewright/targets/include/*_abi.h) CMakeLists.txt
CHECKED := $(wildcard src tests examples tools .ci/*.py)

.PHONY: help install demo test test-all test-dependencies test-oldest-transformers test-wheel lint
.NOTPARALLEL:

help:
	@echo "make demo               run a transformer MLP block, on the GPU if there is one"
	@echo "make test               run the tests"
	@echo "make test-all           run the tests, the exhaustive sweeps and test-dependencies"
	@echo "make test-dependencies  install and test with the oldest and the newest supported dependencies"
	@echo "make test-oldest-transformers  test the models' recognition on the oldest supported transformers"
	@echo "make test-wheel         build the sdist and the wheel, and try the wheel in a clean environment"
	@echo "make lint               run ruff, mypy and import-linter"
	@echo "make install            only set up $(VENV), with the command $(BIN)/tilewright"

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/tilewright demo

test: $(VENV)/.extra-test $(VENV)/.torch
	$(PYTEST) $(PYTEST_ARGS)

test-all: test-dependencies
	$(PYTEST) -m "exhaustive or not exhaustive" $(PYTEST_ARGS)

test-dependencies: $(VENV)/.extra-test $(VENV)/.torch
	$(BIN)/python .ci/check_dependencies.py

# The newer packages behind that folder may announce plugins that their older twins lack.
test-oldest-transformers: $(VENV)/.extra-test $(VENV)/.torch $(VENV)/.oldest-transformers
	PYTHONPATH=$(abspath $(VENV))/oldest-transformers PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		PYTEST_PLUGINS=xdist.plugin,pytest_timeout $(PYTEST) tests/transformers/test_optimize*.py $(PYTEST_ARGS)

test-wheel: $(VENV)/.created
	$(BIN)/python .ci/check_wheel.py

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check $(CHECKED)
	$(BIN)/ruff format --check $(CHECKED)
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.created:
	@$(PYTHON) $(IS_RECENT) || { \
		echo "Tilewright needs Python 3.11 or later, and '$(PYTHON)' is older or missing." \
			"Install one, or name it: make PYTHON=/path/to/python" >&2; exit 1; }
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV) || { \
		echo "Cannot create $(VENV). On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml $(NATIVE)
	@for compiler in $${CXX:-c++ g++ clang++}; do command -v "$$compiler" >/dev/null && exit 0; done; \
		echo "Tilewright needs a C++ compiler, and there is none named $${CXX:-c++, g++ or clang++}." \
			"Install one (on Debian or Ubuntu: apt install g++), or name it in CXX." >&2; exit 1
	@echo "Building Tilewright and installing it in $(VENV)"
	@$(INSTALL) --editable .
	@touch $@

# Asking pip for .[extra] would build the launcher again.
$(VENV)/.extra-%: $(VENV)/.installed
	@echo "Installing the $* extra"
	@$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	@$(INSTALL) --requirement $@.txt
	@mv $@.txt $@

$(VENV)/.oldest-transformers: $(VENV)/.created pyproject.toml
	@echo "Installing the oldest supported transformers"
	@rm -rf $(VENV)/oldest-transformers
	@$(INSTALL) --target $(VENV)/oldest-transformers --no-warn-conflicts \
		"$$(grep -o -m 1 'transformers>=[0-9.]*' pyproject.toml | sed 's/>=/==/')"
	@touch $@

# Any PyTorch that is already there stays.
$(VENV)/.torch: $(VENV)/.installed
	@$(BIN)/python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' || { \
		echo "Installing PyTorch"; $(INSTALL) torch==2.13.0; }
	@touch $@
