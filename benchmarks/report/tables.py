"""The tables of one device's results, for the terminal and for the report alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.cases.setups import MODELS
from benchmarks.report.comparison import Comparison, beside, comparisons, pairs_per_second, step_rows, utilisation
from benchmarks.report.families import family_steps
from benchmarks.report.lines import Line, Rows, finished, job_of, spread_of
from benchmarks.report.prediction import against_peers, our_prediction, whole_runs
from benchmarks.report.reward import reward_steps
from benchmarks.report.sharing import host_parts, shared_steps
from pvminer_fast.commands.plan_tables import figure
from pvminer_fast.costs.hardware import GIB
from pvminer_fast.planning.results import Result, latest

MIB = 2**20


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    lines: list[Line]

    @property
    def columns(self) -> list[str]:
        """Those that some line fills."""
        every = dict.fromkeys(column for line in self.lines for column in line)
        return [column for column in every if any(line.get(column) for line in self.lines)]

    @property
    def cells(self) -> list[list[str]]:
        return [[line.get(column, "") for column in self.columns] for line in self.lines]


def _size(row: Result, key: str, unit: int = GIB) -> str:
    return figure(row.values[key] / unit) if row.values.get(key, 0) > 0 else ""


def _is_whole(row: Result) -> bool:
    return bool(row.settings["layers"] == MODELS[row.settings["model"]].layers)


def _agreement(comparison: Comparison) -> str:
    if not comparison.differences:
        return ""
    return "{:.0e}, {:.0e}".format(*comparison.differences) + ("" if comparison.agrees else " DISAGREE")


def _against_peers(rows: Rows) -> Iterator[Line]:
    for each in comparisons(rows):
        peer, found = each.peer, each.peer.values
        setting = f"{found['micro_batch']}, {found['attention']}" if "micro_batch" in found else ""
        yield job_of(peer) | {
            "Peer": peer.settings["side"],
            "Ours, pairs/s": figure(pairs_per_second(each.ours)),
            "Peer, pairs/s": figure(pairs_per_second(peer)),
            "Speed": "void" if each.agrees is False else f"{figure(each.speed_ratio)}x",
            "At least": "" if each.agrees is False else f"{figure(each.least_ratio)}x",
            "FLOPs": f"{figure(each.flop_ratio)}x",
            "Differences": _agreement(each),
            "Peer's setting": setting + (", recomputed" if found.get("recompute") else ""),
            "Peer's utilisation": f"{utilisation(peer):.0%}",
            "Peer's peak, GiB": _size(peer, "peak_bytes"),
            "Basis": peer.basis + ("" if peer.run == each.ours.run else ", two runs"),
        }


def _step_figures(row: Result) -> Line:
    return {
        "Step, s": figure(row.median),
        "Spread": spread_of(row),
        "Pairs/s": figure(pairs_per_second(row)),
        "Tokens/s": figure(row.values["work"]["tokens"] / row.median),
        "Utilisation": f"{utilisation(row):.0%}",
        "Peak, GiB": _size(row, "peak_bytes"),
    }


def _our_steps(rows: Rows) -> Iterator[Line]:
    for row in step_rows(rows):
        if row.status == "ok" and row.matches(side="ours", variant="default"):
            reference = row.values.get("reference_pairs_per_second")
            extra = {
                "Reference, pairs/s": figure(reference) if reference else "",
                "Basis": row.basis + ("" if row.steady else ", unsteady"),
            }
            yield job_of(row) | {"Pairs": str(row.values["pairs"])} | _step_figures(row) | extra


def _ablation(rows: Rows) -> Iterator[Line]:
    steps = [row for row in finished(rows, "step") if row.matches(side="ours")]
    defaults = [row for row in steps if row.matches(variant="default")]
    for row in steps:
        for default in [] if row in defaults else beside(row, defaults, ("model", "layers", "workload")):
            change = {"Change": row.settings["variant"], "Time": f"{figure(row.median / default.median)}x"}
            yield job_of(row) | change | _step_figures(row)


def _equal_memory(rows: Rows) -> Iterator[Line]:
    ours = [row for row in finished(rows, "step") if row.matches(side="ours", workload="even")]
    for peer in finished(rows, "memory"):
        variant = "recompute" if peer.settings["recompute"] else "no-recompute"
        for row in beside(peer, [row for row in ours if row.matches(variant=variant)], ("model",)):
            yield job_of(peer) | {
                "Recomputed": "yes" if peer.settings["recompute"] else "no",
                "Tokens, ours / TRL": f"{row.values['largest']['tokens']:,} / {peer.values['tokens']:,}",
                "Ours, GiB": _size(row, "peak_bytes"),
                "TRL, GiB": _size(peer, "peak_bytes"),
            }


def _heads(rows: Rows) -> Iterator[Line]:
    heads = finished(rows, "head")
    for ours in [row for row in heads if row.matches(side="ours")]:
        fastest: dict[str, Result] = {}
        for row in sorted(beside(ours, heads, ("model", "trainable", "batch")), key=lambda row: row.median):
            fastest.setdefault(row.settings["side"], row)
        bounded = [fastest[side].median for side in ("trl", "liger", "cce") if side in fastest]
        line = {
            "Model": ours.settings["model"],
            "Head": "trainable" if ours.settings["trainable"] else "frozen",
            "Rows": str(ours.settings["batch"]),
            "Speed": f"{figure(min(bounded) / ours.median)}x" if bounded else "",
            "Scratch, MiB": _size(ours, "scratch_bytes", MIB),
        }
        for side in filter(fastest.__contains__, ("ours", "trl", "liger", "cce", "eager", "compiled")):
            memory = _size(fastest[side], "peak_bytes", MIB)
            line[side] = figure(1e3 * fastest[side].median) + (f" ({memory})" if memory else "")
        yield line


def _attention(rows: Rows) -> Iterator[Line]:
    timed = finished(rows, "attention")
    for ours in [row for row in timed if row.matches(side="ours")]:
        others = [row for row in beside(ours, timed, ("model", "workload")) if row.matches(side="dense")]
        for dense in sorted(others, key=lambda row: row.median)[:1]:
            yield job_of(ours) | {
                "Kernel": ours.settings["kernel"],
                "Ours, ms": figure(1e3 * ours.median),
                "Dense, ms": f"{figure(1e3 * dense.median)} ({dense.settings['kernel']})",
                "Speed": f"{figure(dense.median / ours.median)}x",
                "FLOPs": f"{figure(dense.values['attended'] / ours.values['attended'])}x",
                "Difference": f"{ours.values['error']:.0e}",
            }


def _candidates(rows: Rows) -> Iterator[Line]:
    timed = finished(rows, "candidate")
    for row in timed:
        for present in [one for one in beside(row, timed, ("model", "workload", "part")) if one.matches(way="present")]:
            yield job_of(row) | {
                "Part": row.settings["part"],
                "Way": row.settings["way"],
                "Forward, ms": figure(1e3 * row.values["forward_seconds"]),
                "With backward, ms": figure(1e3 * row.median),
                "Speed": f"{figure(present.median / row.median)}x",
                "Difference": f"{row.values['error']:.0e}",
            }


def _ranks(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "rank"):
        yield job_of(row) | {
            "GPUs": str(row.settings["of"]),
            "Peak, GiB": _size(row, "peak_bytes"),
            "Step without communication, s": figure(row.median),
            "Micro-batches": f"{row.values['micro_batches']:g}",
            "Recomputed layers": str(row.values["recomputed_layers"]),
        }


def _jobs(rows: Rows) -> Iterator[Line]:
    peers = [row for row in finished(rows, "step") if not row.matches(side="ours") and _is_whole(row)]
    for row in finished(rows, "job"):
        pairs, before = row.values["pairs"], row.values["seconds_before_steps"]
        line = job_of(row) | {
            "Messages": f"{row.settings['examples']:,}",
            "Whole job, s": figure(row.median),
            "Start-up and reference, s": figure(before),
            "Steps, s": figure(row.values["step_seconds"]),
        }
        for peer in beside(row, peers, ("model", "workload")):
            seconds = pairs / pairs_per_second(peer) + pairs / 3 / peer.values["reference_pairs_per_second"]
            line[f"{peer.settings['side']}, s (extrapolated)"] = figure(seconds)
        yield line


def _profiles(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "profile"):
        found = row.values
        on_gpu = {
            "GPU busy": f"{found['kernel_seconds'] / row.median:.0%}",
            "Kernel launches": f"{found['kernel_launches']:,}",
            "Waits for the GPU": str(found["waits"]),
        }
        line = {"Step, s": figure(row.median), "Operator calls": f"{found['operator_calls']:,}"}
        yield job_of(row) | line | (on_gpu if found["kernels"] else {})


def _loops(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "loop"):
        yield {
            "Loop": row.settings["side"],
            "Micro-batches": str(row.settings["micro_batches"]),
            "Host time, ms": figure(1e3 * row.median),
            "Operator calls": f"{row.values['operator_calls']:,}",
            "Waits": str(row.values["waits"]),
        }


def _flops(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "flops"):
        found = row.values
        yield job_of(row) | {
            "Needed, GFLOP": figure(found["needed"] / 1e9),
            "Executed": f"{found['executed'] / found['needed'] - 1:+.1%}",
            "Vocabulary products": figure(found["vocabulary_products"]),
            "Micro-batches": str(found["micro_batches"]),
        }


def _kernels(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "profile"):
        for kernel in row.values["kernels"][:8]:
            share = f"{kernel['seconds'] / row.values['kernel_seconds']:.0%}"
            yield job_of(row) | {"Kernel": kernel["name"][:48], "Calls": str(kernel["calls"]), "Share": share}


def _unfinished(rows: Rows) -> Iterator[Line]:
    cases = {row.case: row for row in rows if row.kind == "case"}
    parts = [row for kind in dict.fromkeys(row.kind for row in rows) if kind != "case" for row in latest(rows, kind)]
    for row in [*cases.values(), *parts]:
        if row.status != "ok":
            settings = ", ".join(str(value) for key, value in row.settings.items() if key != "precision")
            detail = f"after {row.median:.0f} s" if row.kind == "case" else f"({row.values.get('error', '')})"
            yield {"Case": row.case, "Settings": settings, "Outcome": f"{row.status} {detail}"}


_TABLES: list[tuple[str, Callable[[Rows], Iterator[Line]], str]] = [
    (
        "Whole steps against peers",
        _against_peers,
        "Quote the At least column: it credits the peer with the shortest step that its search estimated for any "
        "setting. FLOPs is the peer's useful work over ours. Differences are relative, in the first step's log-probs "
        "and gradient norm. The peer's setting is its pairs a micro-batch and its attention kernel.",
    ),
    ("Other families", family_steps, "Our steps are whole. TRL's have one pair, on which the two are also compared."),
    (
        "Our steps",
        _our_steps,
        "Tokens are those of the tree. Spread is the range of the timed steps over their median.",
    ),
    ("Ablation", _ablation, "One change at a time. Time is the step's over the unchanged step's."),
    ("Peak memory at equal tokens", _equal_memory, "One micro-batch. Only ours includes the optimizer's state."),
    (
        "Head",
        _heads,
        "Forward and backward in ms, with peak MiB beyond the inputs. Speed is against the fastest of TRL, Liger (at "
        "its best chunk size) and Cut Cross-Entropy (cce). Eager and compiled hold full logits.",
    ),
    (
        "Attention",
        _attention,
        "One layer, forward and backward, against the fastest dense kernel on separate sequences.",
    ),
    (
        "The instruction once a step",
        shared_steps,
        "The sides take their steps in turn. Two ranks have a core each. Speed is against the first side with as many "
        "ranks: the median over the steps, and the range. Difference is in the loss and the gradient's norm.",
    ),
    (
        "Python's time on one rank of eight",
        host_parts,
        "The first two parts are for 8 messages under the instruction. The steps have next to no arithmetic, and the "
        "collectives send nothing.",
    ),
    ("Candidates", _candidates, "One layer's kernels, without their launches. Speed is against the present way."),
    ("One rank of many", _ranks, "Measured under a process group that sends nothing."),
    ("A whole job", _jobs, "Three epochs through `deepspeed`. A peer's figure is its steps and reference pass alone."),
    (
        "Prediction against peers",
        against_peers,
        "From token ids to token ids. Speed is ours over the peer's, with drafts of scripted answers. Without drafts, "
        "it owes nothing to the script. Equal tokens are those of a short unscripted run. The peer's settings are the "
        "fastest that its search found, and llama.cpp's name has the widest instructions that its build uses.",
    ),
    (
        "Our prediction",
        our_prediction,
        "The chosen tokens are scripted, and every pass is computed. Fed in vain are drafted tokens that were wrong, "
        "over the tokens needed. Host is the decoder's own time without the layers, at a GPU's batch sizes.",
    ),
    (
        "Learning from samples",
        reward_steps,
        "A whole step, from drawing 8 samples a message to the update. Unlike samples share no token, and near-copies "
        "follow a script; real ones lie between. At least credits TRL with the best estimate of its search.",
    ),
    (
        "A whole run",
        whole_runs,
        "SFT and the paper's method through the command line. Replies are capped at the mean length of an answer.",
    ),
    ("Profile", _profiles, "One step."),
    ("Largest kernels", _kernels, "Shares of the GPU's busy time in that step."),
    (
        "The cost of the loop",
        _loops,
        "One step of the 1.5B model's depth with next to no width. Stock is transformers and PEFT under ZeRO-3's "
        "defaults. Sharded is ours with ZeRO-3 holding the frozen weights. Waits are where a GPU would stop the host.",
    ),
    ("FLOPs", _flops, "Executed is PyTorch's count over what the tree needs. Vocabulary products are for each row."),
    ("Did not finish", _unfinished, ""),
]


def result_tables(rows: Rows) -> list[Table]:
    tables = (Table(title, note, list(lines(rows))) for title, lines, note in _TABLES)
    return [table for table in tables if table.lines]
