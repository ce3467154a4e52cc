PYTHON ?= python3
BIN := .venv/bin

.PHONY: test quick lint gpu demo api docs package peers

# `make quick` leaves these out. They start processes, compile, import trainers or run long.
SLOW := distributed auto_plan compile sgld memory docs trainers race benchmarks hugging_face_models
SLOW += auto_edits auto_pace auto_programs damaged_states device disturbance examples

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile
	$(BIN)/pytest -q -n 2 tests/accelerator

quick: lint
	$(BIN)/pytest -q -x -n 2 $(SLOW:%=--ignore=tests/test_%.py)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/dev
	$(BIN)/python -m benchmarks.programs.gpu_report $(OPTIONS)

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
