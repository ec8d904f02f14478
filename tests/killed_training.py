"""`torchtfutil train`, with one rank killed at the given call; "polite" is SIGTERM at a step."""

import itertools
import os
import signal
import sys

import safetensors.torch

import torchtfutil as tfutil
from torchtfutil.cli.main import main
from torchtfutil.gan.trainer import Trainer

kind, rank, fatal_call, *arguments = sys.argv[1:]
calls = itertools.count(1)
owner, name = (safetensors.torch, "save_file") if kind == "snapshot" else (Trainer, "step")
original = getattr(owner, name)


def dying(*args):
    original(*args)
    if tfutil.get_rank() == int(rank) and next(calls) == int(fatal_call):
        if kind == "snapshot":
            os.truncate(args[1], os.path.getsize(args[1]) // 2)
        os.kill(os.getpid(), signal.SIGTERM if kind == "polite" else signal.SIGKILL)


setattr(owner, name, dying)
main(arguments)
