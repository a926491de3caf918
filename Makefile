# Each target makes the virtual environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3

.PHONY: example test test-install test-cuts test-cluster test-gpu gpu-kit wheel test-windows test-macos lint docs tox benchmark benchmark-runs

example: .venv-examples/ready
	.venv-examples/bin/python examples/sortagrad.py $(ARGS)

test: .venv-test/ready
	.venv-test/bin/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-install: .venv-test/ready
	.venv-test/bin/python -m pytest --numprocesses 2 -m install $(ARGS)

test-cuts: .venv-test/ready
	.venv-test/bin/python -m pytest --numprocesses 2 --timeout 900 -m exhaustive tests/training/checkpoint $(ARGS)

test-cluster: .venv-test/ready
	.venv-test/bin/python -m pytest -m cluster tests/cluster $(ARGS)

test-gpu: .venv-test/ready
	tests/emulator/run .venv-test/bin/python -m pytest --numprocesses 2 -m gpu $(ARGS)

# A folder with all that a GPU machine without a network lacks. There: bash build/gpu-kit/run
gpu-kit: wheel
	tests/gpu/kit/build .venv-test/bin/python build/wheel build/gpu-kit

wheel: .venv-test/ready
	rm -rf build/wheel
	.venv-test/bin/python -m build --quiet --wheel --outdir build/wheel

# Windows' own CPython under Wine, with our wheel. Wine wants its output to be a pipe.
test-windows: SHELL = bash -o pipefail
test-windows: wheel
	tests/systems/wine-python .venv-windows 3.11 --upgrade build/wheel/*.whl "numpy<2" \
	  colorama h5py hypothesis pillow psutil pytest pytest-timeout pytest-xdist 2>&1 | cat
	.venv-windows/python -P -m pytest --numprocesses 2 @tests/systems/selection.txt $(ARGS) 2>&1 | cat

test-macos: .venv-test/ready
	PYTHONPATH=$(CURDIR)/tests/systems/macos \
	  .venv-test/bin/python -m pytest @tests/systems/selection.txt $(ARGS)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	for system in linux darwin win32; do .venv-lint/bin/mypy --platform $$system || exit; done
	.venv-lint/bin/lint-imports --no-cache

docs: .venv-docs/ready
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

tox: .venv-lint/ready
	.venv-lint/bin/tox $(ARGS)

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python benchmarks/loaders.py $(ARGS)

benchmark-runs: .venv-benchmark/ready
	.venv-benchmark/bin/python benchmarks/runs.py $(ARGS)

EXTRAS = $*
.venv-test/ready: EXTRAS = test$(if $(NEIGHBOURS),$(comma)neighbours)
comma = ,

.venv-%/ready: pyproject.toml setup.py chainer_ext/compat/_startup.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
