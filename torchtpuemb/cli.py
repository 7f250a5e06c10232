"""The `torchtpuemb` command line. To add a command, write its module and list it in `_COMMANDS`."""

import argparse
import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from torchtpuemb.jobs.commands import check, convert, demo, evaluate, export, init, inspect, predict, train
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.launchers import Membership, find_launch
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
_OVER_RANKS = ("train", "evaluate", "predict")  # under torchrun or srun, the ranks run these together


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit code."""
    words = sys.argv[1:] if argv is None else list(argv)
    if argv is None:  # most of a command's objects are modules, which Python would search again and again
        gc.set_threshold(100_000)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or XLA prints a deprecation notice at each compile
    membership = Membership(find_launch() if words and words[0] in _OVER_RANKS else None)

    def fail(message: str, exit_code: int) -> int:
        if membership.is_first_to_fail():
            print(f"torchtpuemb: {' '.join(message.splitlines())}", file=sys.stderr)
        return exit_code

    try:
        with membership.joined(), handling_signals(stop_at_once):
            arguments = _parse(words, membership)
            _COMMANDS[arguments.command].execute(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return 128 + signal.SIGPIPE
    except JobError as error:
        return fail(f"error: {error}", error.exit_code)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else error
        return fail(f"error: {problem}", JobError.exit_code)
    except Stopped as stopped:
        number, advice = stopped.args
        return fail(f"stopped by {signal.Signals(number).name}; {advice}", 128 + number)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        membership.leave()
    return 0


def _parse(words: Sequence[str], membership: Membership) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchtpuemb", description="Train models with large embedding tables."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('torchtpuemb')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    try:
        with contextlib.redirect_stderr(complaint := io.StringIO()):
            return parser.parse_args(words)
    except SystemExit as ending:
        if ending.code and membership.is_first_to_fail():
            sys.stderr.write(complaint.getvalue())
        raise
