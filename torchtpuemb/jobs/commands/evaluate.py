"""Score a trained run on labelled files, and print the metrics as JSON."""

import json
from argparse import ArgumentParser, Namespace

from torchtpuemb.jobs.commands import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_inference(parser, "the rows to score on")


def execute(arguments: Namespace) -> None:
    from torchtpuemb.jobs.run import inference
    from torchtpuemb.jobs.run.folder import Run

    trained = Run(arguments.run)
    job = options.inference_job(trained.job(), arguments)
    metrics = inference.evaluate(trained, job, arguments.data, options.given_layout(arguments))
    print(json.dumps(metrics, indent=2, allow_nan=False))
