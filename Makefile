PYTHON ?= python3
BIN := .venv/bin
WEIGHTS := src/gtvnode/weights
INSTALLED := .venv/.installed

.PHONY: demo test lint weights

demo: $(INSTALLED)
	$(BIN)/gtvnode demo

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rebuilds the shipped weights. After an interruption, the finished parts are kept and training resumes.
weights: build/locator.safetensors build/simulated
	cp $< $(WEIGHTS)/
	$(BIN)/gtvnode train build/simulated --out build/default --steps 22000
	cp $(addprefix build/default/,model.json weights.safetensors seen.txt) $(WEIGHTS)/default/

build/locator.safetensors: | $(INSTALLED)
	mkdir -p build
	$(BIN)/gtvnode train-locator $@ --steps 5000

build/simulated: | $(INSTALLED)
	rm -rf $@.part
	$(BIN)/gtvnode dataset simulate $@.part --cases 2000 --seed 1 --split train
	$(BIN)/gtvnode dataset simulate $@.part --cases 60 --seed 1 --split validation
	mv $@.part $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
# nnU-Net judges the model import. Its full dependencies would replace torch, for networks no test uses.
	$(BIN)/pip install --quiet --no-deps nnunetv2==2.8.1 dynamic-network-architectures==0.4.4
	touch $@
