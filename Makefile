PYTHON ?= python3
BIN := .venv/bin
PROTOC_BIN := .tools/protoc/bin
STUBS ?= lib

.PHONY: run test lint bench proto docs

run: .venv/.run
	@exec $(BIN)/chiasm serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev $(PROTOC_BIN)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf .tools/stubs && mkdir .tools/stubs && $(MAKE) proto STUBS=.tools/stubs
	diff -r -x __init__.py -x __pycache__ .tools/stubs/chiasm/v1 lib/chiasm/v1

bench: .venv/.run
	$(BIN)/python benchmarks/against_transformers.py $(ARGS)

proto: $(PROTOC_BIN)/.ready
	PATH="$(PROTOC_BIN):$$PATH" python -m grpc_tools.protoc -Iproto --python_out=$(STUBS) \
		--grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) proto/chiasm/v1/*.proto

docs: .venv/.run
	$(BIN)/python -m chiasm_cli.reference > docs/settings.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/.run

# An old generator in an environment of its own: its stubs load on every protobuf from 4.25 on.
$(PROTOC_BIN)/.ready:
	$(PYTHON) -m venv .tools/protoc
	$(PROTOC_BIN)/pip install grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
	touch $@
