# Each target makes the environment that it needs. torch_xla has no build for a Python after 3.13, nor FBGEMM for one
# after 3.14, so there are three. The variable lets pyenv find a version that is installed but not selected.
XLA_PYTHON ?= PYENV_VERSION=3.13 python3.13
BENCH_PYTHON ?= PYENV_VERSION=3.14 python3.14
LATEST_PYTHON ?= PYENV_VERSION=3.15 python3.15
DEVICE ?= xla

# Google's PCI vendor and its TPU chips, as in torchtpuemb/backends/xla/xla.py.
HAS_TPU := $(shell grep -sliE 'PCI_ID=1AE0:00(27|56|5E|62|63|6F|76)' /sys/bus/pci/devices/*/uevent)
XLA_EXTRAS := $(if $(HAS_TPU),tpu,xla),test,docs,dev

# torch_xla links against libpython, which is not on the loader's path in every installation.
LIBPYTHON := $(shell $(XLA_PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))' 2>/dev/null)
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(LIBPYTHON)

# Tests start hundreds of processes, each of which would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# The tests of a file share the processes that they start.
IN_PARALLEL := --numprocesses 2 --dist loadfile
ON_ONE_DEVICE := $(addprefix tests/,lookup nn gradient rules optim keys test_init.py backends/test_cuda.py)

# The tests of buckets start MinIO. They skip if it is not on the PATH and there is no micromamba to install it.
S3_SERVER := $(if $(shell command -v micromamba),.venv-minio/bin/minio)

# $(call environment,PYTHON,EXTRAS) makes the target's environment. Pip would blame an old Python on some library.
define environment
	@$(1) -c 'import sys; sys.version_info >= (3, 13) or sys.exit("torchtpuemb needs Python 3.13 or newer, not " + sys.version)'
	$(1) -m venv --clear $(@D)
	$(@D)/bin/pip install --editable '.[$(2)]'
endef

.PHONY: demo test test-slow test-latest test-device lint docs generate bench

demo: .venv/ready
	.venv/bin/torchtpuemb demo --device xla $(if $(HAS_TPU),,--shards 4)

test: .venv/ready $(S3_SERVER)
	PJRT_DEVICE=CPU .venv/bin/pytest $(IN_PARALLEL) --require-xla -m "not slow"

# The rest: the docs' examples, notebooks, recipes, jobs on several processes, and long sweeps.
test-slow: .venv/ready $(S3_SERVER)
	PJRT_DEVICE=CPU .venv/bin/pytest $(IN_PARALLEL) --require-xla -m slow

# The newest Python and torch, without torch_xla.
test-latest: .venv-latest/ready $(S3_SERVER)
	.venv-latest/bin/pytest $(IN_PARALLEL) -m "not xla"

# The tests that run on one accelerator: DEVICE=xla (a TPU, if there is one) or DEVICE=cuda.
test-device: $(if $(filter xla,$(DEVICE)),.venv,.venv-latest)/ready
	$(<D)/bin/pytest -m $(DEVICE) $(ON_ONE_DEVICE)

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	$(MAKE) generate CHECK=--check

# The manual as a site, with the API reference: open build/site/index.html.
docs: .venv/ready
	.venv/bin/sphinx-build --quiet --fail-on-warning docs build/site

generate: .venv/ready
	.venv/bin/python tools/generate_protos.py $(CHECK)
	.venv/bin/python tools/generate_optimizers.py $(CHECK)
	.venv/bin/python tools/generate_ops.py $(CHECK)

bench: .venv/ready .venv-bench/ready
	.venv/bin/python benchmarks/host.py --peer-python .venv-bench/bin/python
	.venv/bin/python benchmarks/accelerator_step.py --device $(DEVICE)
	.venv/bin/python benchmarks/shapes.py --device $(DEVICE)
	.venv/bin/python benchmarks/storage.py --device $(DEVICE)
	.venv-bench/bin/python benchmarks/storage.py --device cpu
	# Torch's program for the 150 tables of `many` takes minutes to compile.
	.venv/bin/python benchmarks/features.py --on xla --shapes tiny narrow wide
	.venv/bin/python benchmarks/features.py --on mesh --shapes tiny narrow wide
	.venv/bin/python benchmarks/sharded_step.py --kinds mesh
	.venv-bench/bin/python benchmarks/sharded_step.py --kinds ranks
	# This earlier FBGEMM has the faster row-wise Adagrad and lookup.
	.venv/bin/pip install --quiet fbgemm-gpu-cpu==1.4.2
	.venv/bin/python benchmarks/cpu_step.py
	for name in cpu_step shapes features cpu_survey interfaces keyed checkpoint readers reading_ranks many_hosts \
		train_command retrieval serving predictor; do \
		.venv-bench/bin/python benchmarks/$$name.py || exit; \
	done

.venv/ready: pyproject.toml
	$(if $(LIBPYTHON),,$(error torch_xla needs Python 3.13: see docs/tpu.md, or give XLA_PYTHON=/path/to/python))
	$(call environment,$(XLA_PYTHON),$(XLA_EXTRAS))
	touch $@

.venv-latest/ready: pyproject.toml
	$(call environment,$(LATEST_PYTHON),test)
	touch $@

.venv-minio/bin/minio:
	micromamba create --quiet --yes --prefix '$(CURDIR)/.venv-minio' --channel conda-forge minio-server

.venv-bench/ready: pyproject.toml
	$(call environment,$(BENCH_PYTHON),bench)
	.venv-bench/bin/pip install --no-deps torchrec==1.9.2
	touch $@
