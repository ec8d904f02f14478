"""`torchtfutil train`, with a rank killed in each attempt that torchrun makes.

The first argument lists the deaths, each as KIND:RANK:CALL. "polite" is SIGTERM after a step, and
"early" is SIGKILL before one.
"""

import itertools
import os
import signal
import sys

import safetensors.torch

import torchtfutil as tfutil
from torchtfutil.cli.main import main
from torchtfutil.gan.trainer import Trainer

deaths, *arguments = sys.argv[1:]
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
kind, rank, fatal_call = [*deaths.split(","), "step:0:0"][attempt].split(":")
calls = itertools.count(1)
owner, name = (safetensors.torch, "save_file") if kind == "snapshot" else (Trainer, "step")
original = getattr(owner, name)


def dying(*args):
    is_fatal = tfutil.get_rank() == int(rank) and next(calls) == int(fatal_call)
    if not (is_fatal and kind == "early"):
        original(*args)
    if is_fatal:
        if kind == "snapshot":
            os.truncate(args[1], os.path.getsize(args[1]) // 2)
        os.kill(os.getpid(), signal.SIGTERM if kind == "polite" else signal.SIGKILL)


setattr(owner, name, dying)
main(arguments)
