"""`torchtfutil train`, with one rank killed by SIGKILL at the given call of the given kind."""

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
owner, name = (Trainer, "step") if kind == "step" else (safetensors.torch, "save_file")
original = getattr(owner, name)


def dying(*args):
    original(*args)
    if tfutil.get_rank() == int(rank) and next(calls) == int(fatal_call):
        if kind == "snapshot":
            os.truncate(args[1], os.path.getsize(args[1]) // 2)
        os.kill(os.getpid(), signal.SIGKILL)


setattr(owner, name, dying)
main(arguments)
