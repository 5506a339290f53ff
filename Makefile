# PyPI has no pybullet wheel for Python 3.12 or later, so 3.11 is preferred.
PYTHON ?= $(shell python3.11 -c '' 2>/dev/null && echo python3.11 || echo python3)
BIN = .venv/bin

train: .venv/installed
	$(BIN)/python algos/td3.py --env HopperBulletEnv-v0 --expl-noise 0.02 $(FLAGS)

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt | $(BIN)/pip
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))' || echo \
		".venv has $$($(BIN)/python --version), for which PyPI has no pybullet wheel." \
		"pip will compile it, which needs a C++ compiler and many minutes." \
		"To avoid that, press Ctrl-C, delete .venv and see docs/installation.md."
	$(BIN)/pip install -r requirements.txt
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo \
		"PYTHON must be 3.11 or later, got $$($(PYTHON) --version 2>&1); see docs/installation.md." >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv

.PHONY: train test check
