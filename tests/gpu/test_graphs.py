"""Replayed steps equal ordinary ones, over trees that differ in shape and in size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from pvminer_fast.batching.sharing import Sharing, slice_width
from pvminer_fast.config import Config
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.models.graphs import probe_pauses
from pvminer_fast.models.named import MODELS
from pvminer_fast.planning.workloads import WORKLOADS, make_examples
from pvminer_fast.training import ranks
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.model import random_model
from pvminer_fast.training.trainer import Trainer


def test_a_recording_can_pause_for_a_call(gpu):
    assert probe_pauses().passed


def through_a_team_of_one(arranger, spreader):
    """One GPU runs what several would: slices, NCCL's collectives, and graphs in pieces between them."""
    spread, (starts, size) = spreader.apart(10**6), spreader._starts
    yield replace(spread, sharing=Sharing(starts, np.array([[size]]), slice_width(size, 1, uneven=True)))


@pytest.mark.parametrize("shared", [False, True])
def test_graphs_change_no_loss_or_gradient(gpu, one_rank, monkeypatch, shared):
    shape = replace(MODELS["qwen2.5-1.5b"], layers=2, vocabulary=2003, hidden=256, mlp=512, heads=2, kv_heads=1)
    examples = make_examples(replace(WORKLOADS["pv-miner"], instruction=300), shape.vocabulary, 24)
    model_config, results, replays = AutoConfig.for_model(**shape.to_config()), [], []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    for graphs in (False, True):
        if graphs and shared:
            monkeypatch.setattr(Arranger, "_candidates", through_a_team_of_one)
            monkeypatch.setattr(ranks, "team", lambda size: torch.distributed.group.WORLD)
        settings = {"cuda_graphs": graphs, "precision": "fp32", "examples_per_step": 4, "tokens_per_micro_batch": 1300}
        settings |= {"share_instruction": False, "epochs": 5}
        config = Config(model="random", output_dir="unused", data={"train": "unused"}, training=settings)
        setup = Setup.resolve(config, model_config)
        trainer = Trainer(setup, random_model(model_config, setup), examples)
        trainer.score_reference()
        lines = [trainer.step(step) for step in trainer.steps()]
        results.append(
            ([line[key] for line in lines for key in ("loss", "grad_norm")], trainer.engine.whole("adapter", "exp_avg"))
        )
        trainer.engine.close()
        assert bool(replays) == graphs
    assert len(replays) > 2 * len(set(replays)) > 8
    (figures, moment), (replayed_figures, replayed_moment) = results
    assert replayed_figures == pytest.approx(figures, rel=1e-4)
    assert (replayed_moment - moment).norm() <= 1e-4 * moment.norm()
