# Each target makes the environment that it needs, given only Python 3.11 or newer.
PYTHON ?= python3
PEER_PYTHON ?= python3.12
DEVICE ?= xla

# Google's PCI vendor and its TPU chips, as in torchtpuemb/backends/xla/xla.py.
HAS_TPU := $(shell grep -sliE 'PCI_ID=1AE0:00(27|56|5E|62|63|6F|76)' /sys/bus/pci/devices/*/uevent)
XLA := $(if $(HAS_TPU),tpu,xla)

# torch_xla links against libpython, which is not on the loader's path in every installation.
LIBPYTHON := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(LIBPYTHON)

# The tests of a file share the processes that they start.
IN_PARALLEL := --numprocesses 2 --dist loadfile

.PHONY: demo test test-latest test-device lint generate bench

demo: .venv/ready
	.venv/bin/torchtpuemb demo --device xla $(if $(HAS_TPU),,--shards 4)

test: .venv/ready
	PJRT_DEVICE=CPU .venv/bin/pytest $(IN_PARALLEL) --require-xla

# The newest torch that we support, without torch_xla.
test-latest: .venv-latest/ready
	.venv-latest/bin/pytest $(IN_PARALLEL) -m "not xla"

# The tests that run on one accelerator: DEVICE=xla (a TPU, if there is one) or DEVICE=cuda.
test-device: .venv/ready
	.venv/bin/pytest -m $(DEVICE) $(addprefix tests/,lookup nn gradient rules optim keys test_init.py backends/test_cuda.py)

lint: .venv/ready .venv-protoc/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	$(MAKE) generate CHECK=--check

generate: .venv/ready .venv-protoc/ready
	.venv-protoc/bin/python tools/generate_protos.py $(CHECK)
	.venv/bin/python tools/generate_optimizers.py $(CHECK)
	.venv/bin/python tools/generate_ops.py $(CHECK)

bench: .venv/ready .venv-peer/ready
	.venv/bin/pip install --quiet --editable '.[bench]'
	.venv/bin/pip install --quiet --no-deps torchrec==1.4.0
	.venv/bin/python benchmarks/host.py --peer-python .venv-peer/bin/python
	.venv/bin/python benchmarks/accelerator_step.py --device $(DEVICE)
	.venv/bin/python benchmarks/shapes.py --device $(DEVICE)
	for name in cpu_step shapes cpu_survey interfaces sharded_step keyed checkpoint readers train_command; do \
		.venv/bin/python benchmarks/$$name.py || exit; \
	done

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --editable '.[$(XLA),test,dev]'
	touch $@

.venv-latest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install torch==2.13.0 --editable '.[test]'
	touch $@

# Google's preprocessor, for `make bench`.
.venv-peer/ready: benchmarks/host-peer-requirements.txt
	$(PEER_PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --requirement $<
	touch $@

.venv-protoc/ready: tools/protoc-requirements.txt
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --requirement $<
	touch $@
