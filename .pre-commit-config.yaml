# The lint stage of .ci/run, with the same versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: ["ruff==0.17.*"]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: ["ruff==0.17.*"]
        types_or: [python, markdown]
      # mypy runs in the development environment, because it reads JAX's types.
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^stagedflow/
        pass_filenames: false
