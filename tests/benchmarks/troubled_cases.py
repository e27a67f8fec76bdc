"""Cases for the runner's tests, each of which goes wrong in its own way."""

import os
import time

import torch


def out_of_memory_then_fine(recorder):
    with recorder.measuring("trial", size="large"):
        raise torch.OutOfMemoryError
    with recorder.measuring("trial", size="small") as row:
        row.seconds = [1.0, 2.0, 4.0]


def crash_after_a_row(recorder):
    recorder.write(recorder.row("trial", size="before the crash"))
    os._exit(139)


def hang(recorder):
    time.sleep(600)
