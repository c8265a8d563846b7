# Lints and type-checks every Python file. Debian has no ruff, so the tools go in a virtual
# environment under target/. So does the linter of the Fortran files.

PYTHON_TOOLS = $(CARGO_TARGET_DIR)/python-tools

.PHONY: lint-python

lint: lint-python

lint-python: $(PYTHON_TOOLS)/installed
	$(PYTHON_TOOLS)/bin/ruff check --no-cache --line-length 100 $(call sources,*.py)
	$(PYTHON_TOOLS)/bin/ruff format --no-cache --line-length 100 --check $(call sources,*.py)
	$(PYTHON_TOOLS)/bin/mypy --strict --cache-dir $(PYTHON_TOOLS)/cache \
		$(wildcard bench/*.py embed/fortran/generator/*.py scripts/*.py tests/docs/*.py tests/launchers/*.py)

$(PYTHON_TOOLS)/installed: scripts/python.mk
	python3 -m venv $(PYTHON_TOOLS)
	$(PYTHON_TOOLS)/bin/pip install --quiet ruff==0.17.8 mypy==2.5.0 fortitude-lint==0.10.0
	touch $@
