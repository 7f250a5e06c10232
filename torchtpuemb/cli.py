"""The `torchtpuemb` command line. To add a command, write its module and list it in `_COMMANDS`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from torchtpuemb.jobs.commands import check, convert, demo, evaluate, export, init, inspect, predict, train
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.stopping import Stopped, handling_signals, stop_at_once

_COMMANDS = {
    "demo": demo,
    "check": check,
    "init": init,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "inspect": inspect,
    "convert": convert,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit code."""
    parser = argparse.ArgumentParser(
        prog="torchtpuemb", description="Train models with large embedding tables."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('torchtpuemb')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or XLA prints a deprecation notice at each compile
    try:
        with handling_signals(stop_at_once):
            _COMMANDS[arguments.command].execute(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 128 + signal.SIGPIPE
    except JobError as error:
        return _fail(str(error), error.exit_code)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Stopped as stopped:
        number, advice = stopped.args
        print(f"torchtpuemb: stopped by {signal.Signals(number).name}; {advice}", file=sys.stderr)
        return 128 + number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _fail(message: str, exit_code: int = JobError.exit_code) -> int:
    print(f"torchtpuemb: error: {' '.join(message.splitlines())}", file=sys.stderr)
    return exit_code
