import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from on_ranks import on, write_files
from small_job import JOB, ROWS

from torchtpuemb.jobs import launchers
from torchtpuemb.jobs.launchers import Launch, find_launch

pytestmark = pytest.mark.slow

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "n[08-11,20]",
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}
MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1234"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (BATCH_SCRIPT, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SRUN | {"SLURM_PTY_PORT": "9"}, None),
        (SRUN | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1"}, Launch(3, 4, 1, "n08", 15709)),
        (SRUN | MASTER, Launch(0, 4, 0, "127.0.0.1", 1234)),
        (SRUN | TORCHRUN | MASTER, Launch(5, 8, 1, "127.0.0.1", 1234)),
        (SRUN | TORCHRUN | MASTER | {"RANK": "0", "WORLD_SIZE": "1"}, None),
    ],
)
def test_only_processes_that_were_started_together_are_a_launch(variables, expected):
    assert find_launch(variables) == expected


def test_restarted_ranks_agree_on_keys_that_the_dead_ones_did_not_use():
    store, found = dist.HashStore(), []

    def meet(rank, ranks):
        time.sleep(0.05 * rank)  # the first finds only old keys
        found.append(launchers._fresh_prefix(store, Launch(rank, ranks, 0, "", 0)))

    for ranks in (3, 2, 3):
        threads = [threading.Thread(target=meet, args=(rank, ranks)) for rank in range(ranks)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert [found.count(prefix) for prefix in dict.fromkeys(found)] == [3, 2, 3]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextlib.contextmanager
def started(folder, *commands):
    """A process for each list of arguments and its variables. They write to `0.out`, `0.err` and so on."""
    processes = []
    try:
        for number, (words, variables) in enumerate(commands):
            with (folder / f"{number}.out").open("w") as out, (folder / f"{number}.err").open("w") as err:
                env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
                words = [sys.executable, "-m", *map(str, words)]
                processes.append(subprocess.Popen(words, stdout=out, stderr=err, env=env))
        yield processes
    finally:
        for process in processes:
            process.terminate()  # torchrun then ends its workers
        for process in processes:
            process.wait()


def written(folder, suffix):
    return [path.read_text() for path in sorted(folder.glob(f"?.{suffix}"))]


def test_two_torchrun_nodes_continue_by_themselves_after_a_worker_is_killed(job, tmp_path):
    text = JOB.replace("shuffle_rows: 0", "shuffle_rows: 16 checkpoint_minutes: 1e-9")
    job.write_text(text.replace("epochs: 2", "epochs: 3"))
    files, run = write_files(tmp_path / "files"), tmp_path / "run"
    torchrun = ["torch.distributed.run", "--nnodes", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"]
    torchrun += ["--local-addr", "127.0.0.1", "--master-port", free_port(), "--node-rank"]
    train = ["train", job, "--data", files, "--out", run, "--device", "cpu", "--start-or-resume"]
    with started(tmp_path, *(([*torchrun, n, "-m", "torchtpuemb", *train], {}) for n in range(2))) as nodes:
        while not (run / "job.pbtxt").exists():
            assert nodes[0].poll() is nodes[1].poll() is None, written(tmp_path, "err")
            time.sleep(0.01)
        (worker,) = Path(f"/proc/{nodes[1].pid}/task/{nodes[1].pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        assert [node.wait(600) for node in nodes] == [0, 0], written(tmp_path, "err")
    assert re.search(r"2 shards, from step \d+", written(tmp_path, "err")[0])
    first, second = written(tmp_path, "out")
    assert (first.splitlines()[0].endswith(f"on {ROWS} training rows"), second) == (True, "")

    on(2, "train", job, "--data", files, "--out", tmp_path / "whole")
    assert (run / "metrics.csv").read_text() == (tmp_path / "whole" / "metrics.csv").read_text()


def test_slurms_tasks_give_one_result_or_one_error(job, train, tmp_path):
    files = write_files(tmp_path / "files")
    expected = train(job, "--data", files, out=tmp_path / "run")

    def srun(*data):
        step = SRUN | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
        step["MASTER_PORT"] = free_port()
        words = ["torchtpuemb", "evaluate", tmp_path / "run", "--device", "cpu", *data]
        with started(tmp_path, *((words, step | {"SLURM_PROCID": rank}) for rank in "01")) as tasks:
            return [task.wait(600) for task in tasks]

    assert srun("--data", files) == [0, 0], written(tmp_path, "err")
    first, second = written(tmp_path, "out")
    assert (json.loads(first)["log_loss"], second) == (pytest.approx(expected["log_loss"]), "")
    assert srun("--data", tmp_path / "absent.csv") == [2, 2]
    assert (
        "".join(written(tmp_path, "err"))
        == f"torchtpuemb: error: {tmp_path}/absent.csv: No such file or directory\n"
    )
