"""What the suite runs, most important first. Expected seconds are those of one H100 or H200, or of two CPU cores."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness.runner import ROOT, Case
from pvminer_fast.errors import UserError

SMALL, MIDDLE, LARGE, HUGE = "qwen2.5-1.5b", "llama-3.2-3b", "llama-3.1-8b", "llama-3.3-70b"
MAIN_WORKLOADS = ("pv-miner", "short", "chat")
RELEASE = "4f82b62"  # the commit whose decoder and trainer are peers
_ABLATIONS = ("dpo", "no-tree", "torch-head", "torch-layers", "torch-attention", "no-graphs")
_EQUAL_MEMORY = [("even", "no-recompute"), ("even", "recompute")]


def _ours(name: str, seconds: float, model: str, runs: Sequence[tuple[str, str]], repeats: int, **more: Any) -> Case:
    arguments = {"model": model, "runs": runs, "repeats": repeats, **more}
    return Case(f"{name}/{model}", ".our_steps:our_steps", seconds, arguments, distributed=True)


def _steps(model: str, seconds: float, repeats: int, workloads: Sequence[str] = MAIN_WORKLOADS, **more: Any) -> Case:
    runs = [(workload, "default") for workload in workloads]
    return _ours("ours", seconds, model, runs, repeats, compared=workloads, **more)


def _peer(side: str, model: str, seconds: float, workloads: Sequence[str] = MAIN_WORKLOADS, **more: Any) -> Case:
    target = {"trl": ".peer_steps:trl_steps", "unsloth": ".unsloth_steps:unsloth_steps"}[side]
    arguments = {"model": model, "workloads": workloads, **more}
    case = Case(f"{side}/{model}", target, seconds, arguments, distributed=side == "trl", packages=(side,))
    python = os.environ.get("UNSLOTH_PYTHON") if side == "unsloth" else None
    return replace(case, python=python, packages=()) if python else case


def _head(name: str, seconds: float, sides: Sequence[str], packages: tuple[str, ...] = (), **more: Any) -> Case:
    arguments = {"sides": sides, "models": (SMALL, LARGE), "rows": 8192, "workload": "pv-miner", **more}
    return Case(f"head/{name}", ".head:heads", seconds, arguments, packages=packages)


def llama_servers() -> list[str]:
    """The builds that LLAMA_SERVER lists as PATH lists folders, or else the one on PATH."""
    named = [name for name in os.environ.get("LLAMA_SERVER", "").split(os.pathsep) if name]
    if absent := [name for name in named if not shutil.which(name)]:
        raise UserError(f"LLAMA_SERVER: {absent[0]} is not a program. Give the path of `llama-server`.")
    return [str(Path(found).absolute()) for found in map(shutil.which, named or ["llama-server"]) if found]


def _lacking_release() -> str:
    without_history, _ = subprocess.getstatusoutput(f"git -C '{ROOT}' cat-file -e {RELEASE}")
    return f"commit {RELEASE}" if without_history else ""


def _rank(model: str, seconds: float, workload: str, variant: str) -> Case:
    arguments = {"model": model, "workload": workload, "count": 8, "variant": variant}
    return Case(f"rank/{model}", ".our_steps:one_rank_of_many", seconds, arguments)


def _predictions(model: str, seconds: Mapping[str, float], **arguments: Any) -> list[Case]:
    """A case for each side in `seconds`. The arguments are those of `prediction.method.measure`."""
    servers = llama_servers()
    sides: dict[str, tuple[str, dict[str, Any], tuple[str, ...], str]] = {
        "ours": ("ours:ours", {}, (), ""),
        "release": ("earlier:earlier", {"commit": RELEASE}, (), _lacking_release()),
        "generate_batch": ("continuous:generate_batch", {}, (), ""),
        "llama.cpp": ("llama_server:llama_server", {"programs": servers}, ("gguf",), "" if servers else "llama-server"),
    }
    return [
        Case(
            f"predict/{side}/{model}",
            f".prediction.{target}",
            seconds[side],
            {"model": model, **arguments, **own},
            packages=packages,
            lacking=lacking,
        )
        for side, (target, own, packages, lacking) in sides.items()
        if side in seconds
    ]


def _whole_run(model: str, seconds: float, workload: str, messages: int) -> Case:
    arguments = {"model": model, "workload": workload, "messages": messages}
    return Case(f"run/{model}", ".whole_run:whole_run", seconds, arguments)


def _rewards(model: str, seconds: tuple[float, float], repeats: tuple[int, int], **changes: Any) -> list[Case]:
    shared = {"model": model, "workloads": MAIN_WORKLOADS[:2], "messages": 8, **changes}
    return [
        Case(f"reward/ours/{model}", ".reward.ours:ours", seconds[0], shared | {"repeats": repeats[0]}),
        Case(
            f"reward/trl/{model}", ".reward.grpo:grpo", seconds[1], shared | {"repeats": repeats[1]}, packages=("trl",)
        ),
    ]


def _family(model: str, seconds: float, workload: str, one_pair: str, repeats: int) -> Case:
    arguments = {"model": model, "workload": workload, "one_pair": one_pair, "repeats": repeats}
    return Case(f"family/{model}", ".families:family", seconds, arguments, packages=("trl",))


def _settings(messages: int) -> list[tuple[str, int]]:
    """Many messages under the instruction, the same without one, and a single message under it."""
    return [("pv-miner", messages), ("short", messages), ("pv-miner", 1)]


def gpu_cases() -> list[Case]:
    sizes = [("pv-miner-3", "default"), ("pv-miner-96", "default")]
    layouts = [("pv-miner", variant) for variant in ("recompute", "sharded", "all-weights", "cut", "nf4")]
    profiled = [(SMALL, "pv-miner"), (SMALL, "chat"), (LARGE, "pv-miner")]
    limits = (0.5, 4, 15)
    others = _predictions(SMALL, {"ours": 45, "generate_batch": 80}, runs=_settings(3000)[1:], limits=limits)
    return [
        Case("tests", ".gpu_tests:gpu_tests", 90),
        *_predictions(SMALL, {"ours": 40, "generate_batch": 50}, runs=_settings(3000)[:1], limits=limits),
        _whole_run(SMALL, 240, "pv-miner", 1100),
        *_predictions(LARGE, {"ours": 85, "generate_batch": 70}, runs=_settings(2000)[:1], limits=limits),
        _steps(SMALL, 50, 16),
        Case("profile", ".profiling:profiles", 25, {"runs": profiled}),
        _peer("trl", SMALL, 70, equal_memory=True),
        _steps(LARGE, 45, 6),
        _peer("trl", LARGE, 110, equal_memory=True),
        _peer("unsloth", SMALL, 90),
        _peer("unsloth", LARGE, 130),
        Case("candidates", ".candidates:candidates", 60, {"runs": profiled}),
        *(replace(case, name=f"{case.name}/other-settings") for case in others),
        *_rewards(SMALL, (70, 150), (8, 2)),
        _head("ours", 28, ["ours"], scratch_rows=(512, 65_536)),
        _head("peers", 40, ["trl", "eager", "liger"], packages=("trl",)),
        _ours("sizes", 18, SMALL, sizes + _EQUAL_MEMORY, 4),
        _ours("sizes", 30, LARGE, sizes + _EQUAL_MEMORY, 4),
        _rank(LARGE, 25, "pv-miner-3", "default"),
        _rank(HUGE, 40, "pv-miner", "sharded"),
        _ours("slices", 50, HUGE, [(workload, "default") for workload in MAIN_WORKLOADS], 6, depths=(2, 4, 8)),
        _ours("ablation", 40, SMALL, [("pv-miner", variant) for variant in _ABLATIONS], 4),
        Case("attention", ".attention:attention", 15, {"models": (SMALL, LARGE), "workloads": MAIN_WORKLOADS}),
        _ours("layouts", 20, SMALL, layouts, 4),
        _steps(MIDDLE, 28, 6),
        _head("cce", 25, ["cce"], packages=("cut_cross_entropy",)),
        Case("job/" + SMALL, ".job:job", 110, {"model": SMALL, "workload": "pv-miner", "examples": 1100}),
        _peer("trl", MIDDLE, 75),
        _peer("trl", HUGE, 50, depths=(2, 4)),
        _head("compiled", 35, ["compiled"], workload=None),
        _steps(HUGE, 200, 2),  # on one GPU, this runs out of memory at once
    ]


def cpu_cases() -> list[Case]:
    model = "smollm2-135m-slice"
    counted = [
        (model, None, "pv-miner", "default"),
        (model, None, "chat", "default"),
        (model, None, "pv-miner", "recompute"),
        (model, None, "pv-miner-3", "all-weights"),
        (model, 4, "pv-miner", "cut"),
        (model, 4, "pv-miner", "cut-recompute"),
        (model, 30, "tiny-chat", "nf4"),
        ("narrow", None, "pv-miner", "default"),
        ("narrow", None, "short", "recompute"),
        ("narrow", 10, "chat", "all-weights"),
        (SMALL, 1, "pv-miner-3", "default"),
        (MIDDLE, 1, "tiny", "default"),
    ]
    sharded = [(model, 8, "tiny", variant) for variant in ("sharded", "all-weights", "all-weights-sharded")]
    sharded += [(model, 4, "pv-miner-3", variant) for variant in ("apart", "default", "sharded")]
    sharing = {"commit": RELEASE, "model": model, "layers": (10, 4), "budget": 4200, "repeats": 5}
    predicting = {"ours": 250, "generate_batch": 300, "llama.cpp": 240, "release": 160}
    target = ".live_tensors:live_tensors"
    return [
        _steps(model, 300, 12),
        _peer("trl", model, 530, MAIN_WORKLOADS[:1]),
        replace(_peer("trl", model, 240, MAIN_WORKLOADS[1:]), name=f"trl/{model}/no-instruction"),
        *_predictions(model, predicting, runs=_settings(64), limits=(1, 45, 150)),
        *_rewards(model, (250, 1000), (4, 1)),
        *(
            _family(f"{name}-slice", 800, "pv-miner", "one-pair", 2)
            for name in ("medgemma-4b", "phi-4-mini", "qwen3.5-0.8b")
        ),
        _ours("ablation", 30, model, [("pv-miner", "dpo")], 2),
        Case("loop", ".loop:loop", 60, {"model": "narrow", "workload": "tiny-chat"}),
        Case("sharing", ".sharing:sharing", 900, sharing, lacking=_lacking_release()),
        Case("host", ".host:host", 40, {"model": "narrow", "count": 8}),
        Case("flops", ".flops:flops", 45, {"model": model, "workloads": MAIN_WORKLOADS}),
        Case("memory/one-rank", target, 300, {"runs": counted}),
        Case("memory/eight-ranks", target, 90, {"runs": sharded, "count": 8}),
    ]


def smoke_cases() -> list[Case]:
    """Every kind of case that can run without a GPU, in seconds."""
    workloads = ("tiny", "tiny-chat")
    runs = [("tiny-chat", "default"), *(("tiny", variant) for variant in ("default", "no-tree", "all-weights"))]
    predicting = dict.fromkeys(("ours", "generate_batch", "llama.cpp"), 10)
    return [
        _ours("ours", 20, "tiny", runs, 2, compared=workloads),
        _peer("trl", "tiny", 15, workloads),
        _head("all", 10, ["ours", "trl", "eager"], packages=("trl",), models=["tiny"], rows=64, workload="tiny"),
        Case("attention", ".attention:attention", 10, {"models": ["tiny"], "workloads": workloads}),
        Case("profile", ".profiling:profiles", 10, {"runs": [("tiny", "tiny")]}),
        _rank("tiny", 10, "tiny", "sharded"),
        Case("job/tiny", ".job:job", 20, {"model": "tiny", "workload": "tiny", "examples": 4}),
        *_predictions("tiny", predicting, runs=[("tiny", 2)], limits=(0, 0, 60)),
        *_rewards("tiny", (15, 15), (1, 1), workloads=["tiny"], messages=1),
        _whole_run("tiny", 30, "tiny", 10),
    ]
