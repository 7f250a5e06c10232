"""Tables in half precision and on the host, beside float32 tables on the device and FBGEMM's float16."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from harness import WORKLOADS, check_equal, device_named, heading, race, show, training, verdict

import torchtpuemb as te
from torchtpuemb import cli

RECIPES = Path(__file__).parents[1] / "recipes"
LARGE = ("criteo", "multihot", "uniform")
HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def seeded_tables(workload, device="cpu", **storage):
    torch.manual_seed(0)
    return workload.collection(partial(te.Table, **storage), device=device)


def half_on_the_cpu():
    import cpu_step  # which needs FBGEMM
    from fbgemm_gpu.split_embedding_configs import SparseType

    def our_step(model):
        optimizer = task.ours(model.parameters(), cpu_step.RATE, eps=cpu_step.EPS)
        return cpu_step.training(lambda batch: model(batch["named"]).concat(), optimizer, upstream)

    heading("CPU step (ms)", "optimizer", "workload", "float32", *HALVES, "FBGEMM float16", "ratio")
    for kind in ("row-wise", "adagrad"):
        task, over_float32, over_fbgemm = cpu_step.TASKS[kind], [], []
        for name in LARGE:
            workload = WORKLOADS[name]
            upstream = cpu_step.upstream_for(workload)
            steps = {
                str(one): our_step(seeded_tables(workload, storage_dtype=one))
                for one in (None, *HALVES.values())
            }
            fbgemm = cpu_step.fbgemm_for(
                workload, task, weights_precision=SparseType.FP16, stochastic_rounding=True
            )
            steps["fbgemm"] = cpu_step.training(
                lambda batch, call=fbgemm: call(*batch["flat"]), fbgemm, upstream
            )
            full, *halves, theirs = race(steps, cpu_step.batches_of(name)).values()
            over_float32.append(max(halves) / full), over_fbgemm.append(theirs / halves[1])
            show(kind, name, full, *halves, theirs, over_fbgemm[-1])
            del steps, fbgemm
        verdict(f"{kind}, the slower half precision over float32, at worst", max(over_float32), at_most=1)
        verdict(
            f"{kind}, FBGEMM over ours, geometric mean", statistics.geometric_mean(over_fbgemm), at_least=2
        )


def on_a_device(device):
    heading(
        f"{device.type} step, row-wise Adagrad (ms)",
        "workload",
        "float32",
        "bfloat16",
        "on the host",
        "ratio",
    )
    ratios = []
    for name, workload in WORKLOADS.items():
        ways = {"float32": {}, "bfloat16": {"storage_dtype": torch.bfloat16}, "host": {"on_host": True}}
        models, steps = {way: seeded_tables(workload, device, **storage) for way, storage in ways.items()}, {}
        for way, model in models.items():
            optimizer = te.optim.RowWiseAdagrad(model.parameters(), 0.001, initial_accumulator_value=0.1)
            steps[way] = training(lambda batch, model=model: model(batch).concat(), optimizer, device=device)
        batches = [dict(zip(models["host"].tables, ids, strict=True)) for ids in workload.batches(32)]
        times = race(steps, batches)
        with torch.no_grad():
            check_equal(*(models[way](batches[0]).concat() for way in ("host", "float32")))
        ratios.append(times["host"] / times["float32"])
        show(name, *times.values(), ratios[-1])
        del models, steps, model, optimizer
    verdict("a host table over a device table, at worst", max(ratios), at_most=1.3)


def score(recipe, files, metric, precision, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        text = (
            (RECIPES / recipe)
            .read_text()
            .replace("embedding {", f'embedding {{ storage_dtype: "{precision}"')
        )
        (job := Path(folder, "job.pbtxt")).write_text(f"{text}\nseed: {seed}")
        arguments = [job, "--data", files[0], "--test", files[1], "--out", f"{folder}/run"]
        if cli.main(["train", *map(str, arguments)]):
            raise SystemExit(1)
        return json.loads(Path(folder, "run", "metrics.json").read_text())[metric]


def accuracy(recipe, files, metric, tolerance):
    means = {
        precision: statistics.mean(score(recipe, files, metric, precision, seed) for seed in range(3))
        for precision in ("", *HALVES)
    }
    for precision in HALVES:
        what = f"{recipe}, {metric} in {precision} ({means[precision]:.4f}) from float32 ({means['']:.4f})"
        verdict(what, abs(means[precision] - means[""]), at_most=tolerance)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "xla", "cuda"], help="time steps there")
    parser.add_argument(
        "--criteo", nargs=2, metavar=("TRAIN", "TEST"), help="compare accuracy on these files"
    )
    parser.add_argument("--movielens", nargs=2, metavar=("TRAIN", "TEST"))
    arguments = parser.parse_args()
    if arguments.device:
        half_on_the_cpu() if arguments.device == "cpu" else on_a_device(device_named(arguments.device))
    if arguments.criteo:
        accuracy("criteo_dlrm.pbtxt", arguments.criteo, "auc", 0.002)
    if arguments.movielens:
        accuracy("movielens_mf.pbtxt", arguments.movielens, "rmse", 0.005)


if __name__ == "__main__":
    main()
