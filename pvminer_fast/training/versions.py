"""The versions that a bug report or a run's record needs."""

import platform
from importlib import metadata

PACKAGES = (
    "pvminer-fast", "torch", "triton", "transformers", "peft", "deepspeed", "liger-kernel", "flash-attn-4", "datasets",
)  # fmt: skip


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
