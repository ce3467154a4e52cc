PYTHON ?= python3
BIN := .venv/bin

.PHONY: test gpu demo api docs package peers

test: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile
	$(BIN)/pytest -q -n 2 tests/accelerator

gpu: .venv/dev
	$(BIN)/python benchmarks/gpu_report.py $(OPTIONS)

demo: .venv/demo
	$(BIN)/python -m ekfac.demo

api: .venv/dev
	$(BIN)/python tools/api_reference.py

docs: .venv/dev
	$(BIN)/mkdocs build --strict

package: .venv/dev
	bash .ci/package

# Without their dependencies, which would bring torchvision and another build of torch.
peers: .venv/dev
	$(BIN)/pip install --no-deps -r requirements/peers.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml requirements/torch.txt | $(BIN)/python
	$(BIN)/pip install -r requirements/torch.txt -e ".[demo]"
	touch $@

.venv/dev: .venv/demo requirements/dev.txt
	$(BIN)/pip install -r requirements/dev.txt
	$(BIN)/pip install --no-deps timm==1.1.0 # Its torchvision would bring another build of torch.
	touch $@
