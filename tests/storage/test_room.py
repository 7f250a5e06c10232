"""What cannot fit in memory is refused before it is filled, with the bytes needed."""

import contextlib
import gc
import sys
from types import SimpleNamespace

import pytest
import torch
from distributed import launch

import torchtpuemb as te
from torchtpuemb.backends import backend_of
from torchtpuemb.backends.xla import xla
from torchtpuemb.storage import host_memory as memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MIB = 2**20
UNLIMITED = 2**63 - 4096  # as cgroups of version 1 write it


def leave(patch, room):
    """Make the machine so small that `room` bytes are left."""
    gc.collect()
    limit = memory.usage()[0] + room
    patch.setattr(memory, "_host_limit", lambda: limit)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": MIB, "a/memory.max": "max"}),
        ("0::/a/b", {"a/b/memory.max": 2 * MIB, "a/memory.max": MIB, "c/memory.max": 1}),
        ("0::/", {"memory.max": MIB}),
        (
            "5:cpu,cpuacct:/b\n4:memory:/a\n0::/",
            {"memory/a/memory.limit_in_bytes": MIB, "memory/memory.limit_in_bytes": UNLIMITED},
        ),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": MIB}),
    ],
)
def test_the_tightest_cgroup_is_the_limit(tmp_path, monkeypatch, groups, files):
    for name, content in {"cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory._host_limit.__wrapped__() == MIB


def test_tables_that_fit_only_one_by_one_are_refused(device, monkeypatch):
    if device.type in ("cuda", "lazy") or (device.type == "xla" and xla.is_tpu()):
        pytest.skip("these tables are not counted against the host's memory")
    leave(monkeypatch, 1500 * MIB)
    with pytest.raises(MemoryError, match="need 3,221,225,472 bytes"):
        te.EmbeddingCollection([te.Table(f"t{dim}", 2**28 // dim, dim) for dim in (1, 2, 4)], device=device)


def two_tables_with_room_for_one(_place):
    te.EmbeddingBag(2**12, 64)  # compiles the initializer
    with pytest.MonkeyPatch.context() as patch:
        leave(patch, 192 * MIB)
        first = te.EmbeddingBag(2**19, 64)
        with pytest.raises(MemoryError, match=f"need {first.weight.nbytes:,} bytes"):
            te.EmbeddingBag(2**19, 64)


def test_an_earlier_table_counts_against_a_later_one():
    """In a new process: after other tests, the first table may fit in memory that the allocator has kept."""
    with contextlib.closing(launch.Cluster("ranks", 1)) as process:
        process.run(two_tables_with_room_for_one)


def step_without_room(place):
    bag = te.EmbeddingBag(2**18, 64, device=place.device, shard_over=place.shard_over)
    optimizer = te.optim.Adagrad(bag.parameters())
    before = bag([[3]])
    before.sum().backward()
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(MemoryError, match=r"need 67,1\d\d,\d\d\d bytes"),
    ):
        leave(patch, 16 * MIB)
        optimizer.step()
    assert torch.equal(bag([[3]]).cpu(), before.cpu())
    optimizer.step()
    assert not torch.equal(bag([[3]]).cpu(), before.cpu())


def test_slots_that_do_not_fit_are_refused_before_anything_changes():
    launch.run_here(step_without_room)


def test_a_load_without_room_for_every_slot_changes_no_table(monkeypatch):
    model = te.EmbeddingCollection([te.Table("small", 4, 2), te.Table("large", 2**18, 64)])
    states = te.retrieve_all(model, te.optim.Adagrad(model.parameters()))
    before = model.tables["small"].weight.detach().clone()
    states["small"]["parameters"] += 1
    leave(monkeypatch, 16 * MIB)
    with pytest.raises(MemoryError):
        te.load_all(model, te.optim.Adagrad(model.parameters()), states)
    assert torch.equal(model.tables["small"].weight, before)


@pytest.mark.xla
def test_the_slots_of_all_virtual_devices_count():
    launch.run("mesh", 4, step_without_room)


@pytest.mark.xla
def test_a_tpu_is_asked_how_much_it_has_left(monkeypatch):
    from torch_xla.core import xla_model

    monkeypatch.setattr(xla, "is_tpu", lambda: True)
    monkeypatch.setattr(xla_model, "get_memory_info", lambda _: {"bytes_used": MIB, "bytes_limit": 4 * MIB})
    with pytest.raises(MemoryError, match="need 4,000,000 bytes, but at most 3,145,728 of the 4,194,304"):
        te.EmbeddingBag(10**5, 10, device="xla")


def test_a_gpu_is_asked_how_much_it_has(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=MIB))
    backend_of(torch.device("cuda", 0)).check_room(MIB)
    with pytest.raises(MemoryError, match=r"need 1,048,577 bytes.*on cuda:0"):
        backend_of(torch.device("cuda", 0)).check_room(MIB + 1)


def four_slots_with_room_for_three(_place):
    bags = torch.nn.ModuleList(te.EmbeddingBag(2**25 // dim, dim) for dim in (32, 64))
    optimizer = te.optim.Adam(bags.parameters())
    sum(bag(torch.tensor([[0]])).sum() for bag in bags).backward()
    with pytest.MonkeyPatch.context() as patch:
        leave(patch, 400 * MIB)
        with pytest.raises(MemoryError, match=f"need {4 * 128 * MIB:,} bytes"):
            optimizer.step()
    assert not any(optimizer.state.values())


def test_all_the_slots_of_a_step_count_together():
    with contextlib.closing(launch.Cluster("ranks", 1)) as process:
        process.run(four_slots_with_room_for_three)
