# The linters come from `.venv-lint`, which `make lint` makes, so they are those that CI runs.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
