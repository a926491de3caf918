# Each target makes the virtual environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3

.PHONY: example test test-install test-gpu lint docs tox benchmark

example: .venv-examples/ready
	.venv-examples/bin/python examples/sortagrad.py $(ARGS)

test: .venv-test/ready
	.venv-test/bin/python -m pytest --numprocesses 3 --dist worksteal -m "not install" $(ARGS)

test-install: .venv-test/ready
	.venv-test/bin/python -m pytest --numprocesses 2 -m install $(ARGS)

test-gpu: .venv-test/ready
	tests/emulator/run .venv-test/bin/python -m pytest --numprocesses 2 -m gpu $(ARGS)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports --no-cache

docs: .venv-docs/ready
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

tox: .venv-lint/ready
	.venv-lint/bin/tox $(ARGS)

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python benchmarks/loaders.py $(ARGS)

EXTRAS = $*
.venv-test/ready: EXTRAS = test$(if $(NEIGHBOURS),$(comma)neighbours)
comma = ,

.venv-%/ready: pyproject.toml setup.py chainer_ext/compat/_startup.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
