"""Trouble for a forked command to meet. Each function here serves as its `prepare`."""

import logging
import math
import os
import sys
import threading
import time
import warnings
from itertools import count
from pathlib import Path
from pkgutil import resolve_name


def before(function, action, rank=0, call=1):
    """Have `rank` do `action` just before the given call of a function under `pvminer_fast`."""
    path, _, name = function.rpartition(".")
    owner, calls = resolve_name(f"pvminer_fast.{path}"), count(1)
    original = getattr(owner, name)

    def troubled(*arguments, **keywords):
        if next(calls) == call and os.environ["SLURM_PROCID"] == str(rank):
            action()
        return original(*arguments, **keywords)

    setattr(owner, name, troubled)


def writes_wait_for_each_other(folder):
    """Each of two ranks goes on with its first checkpoint file only once the other has begun its own."""

    def meet():
        (folder / f"writing-{os.environ['SLURM_PROCID']}").touch()
        for _ in range(3000):
            if len(list(folder.glob("writing-*"))) == 2:
                return
            time.sleep(0.01)
        raise OSError(5, "the other rank never wrote")

    before("training.checkpoints.save_file", meet, rank=os.environ["SLURM_PROCID"])


def _spoil_step_2(spoil):
    from pvminer_fast.training.trainer import Trainer

    original = Trainer._loss_sums

    def loss_sums(trainer, batch):
        sums = original(trainer, batch)
        if trainer.done == 1 and os.environ["SLURM_PROCID"] == "1":
            sums["loss"] = spoil(sums["loss"])
        return sums

    Trainer._loss_sums = loss_sums


def nan_loss_in_step_2():
    _spoil_step_2(lambda loss: loss + math.nan)


def nan_gradient_in_step_2():
    """The loss stays finite: the square root's slope at 0 does not."""
    _spoil_step_2(lambda loss: loss + (loss - loss.detach()).sqrt())


def leak_in_every_way(text):
    """What a library that is given a message might do with it."""

    def fail():
        raise KeyError(text)

    class Finalised:
        __del__ = staticmethod(fail)

    def leak():
        warnings.warn(text, stacklevel=1)
        logging.getLogger("library").error("cannot read %s", text, exc_info=KeyError(text))
        (thread := threading.Thread(target=fail)).start()
        thread.join()
        Finalised()
        try:
            fail()
        except KeyError as error:
            raise OSError(5, text, text) from error

    before("annotations.tables.Row.text", leak)


def watch(folder):
    """Refuse the network. Report attempts at it, files made outside `folder`, and what strangers could read in it.

    Python announces each socket call, and each change to a file, before it happens.
    """
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = False
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.pop(name, None)
    os.umask(0)
    network = ("socket.connect", "socket.getaddrinfo", "socket.gethostby", "socket.getnameinfo", "socket.send")

    def audit(event, arguments):
        if event.startswith(network):
            os.write(2, f"BREACH: {event} {arguments}\n".encode())
            raise OSError("the test refuses connections")
        if event in ("os.chmod", "os.rename", "shutil.rmtree"):
            for entry in os.scandir(folder):
                if entry.stat().st_mode & 0o027:
                    os.write(2, f"BREACH: {entry.path} is open to strangers\n".encode())
        if event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT:
            path = Path(arguments[0]).absolute()
            if not path.is_relative_to(folder):
                os.write(2, f"ELSEWHERE: {path}\n".encode())

    sys.addaudithook(audit)
