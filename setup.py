"""Package metadata. `kernels/` is no package itself: that name belongs to one that transformers imports."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="pvminer-fast",
    version="0.1.0",
    description="A fast PVminerLLM2 trainer for structured extraction from patient text",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[*find_packages(include=["pvminer_fast*"]), *find_packages("kernels"), "pvminer_fast.configs"],
    package_dir={"pvminer_kernels": "kernels/pvminer_kernels", "pvminer_fast.configs": "configs"},
    package_data={"": ["py.typed", "**/*.yaml", "**/*.json", "**/*.jsonl", "**/*.jinja", "**/*.md"]},
    install_requires=[
        "accelerate>=1.15",
        "charset-normalizer>=3.4",
        "datasets>=4.8",
        "deepspeed>=0.20.4,<0.21",
        "filelock>=3.16",
        "huggingface-hub>=1",
        "jinja2>=3.1",
        "liger-kernel>=0.8.7,<0.9",
        "matplotlib>=3.9",
        "numpy>=2",
        "openpyxl>=3.1",
        "peft>=0.18",
        "psutil>=6",
        "pydantic>=2.11",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.6",
        "tensorboard>=2.18",
        "tokenizers>=0.22",
        "torch>=2.11",
        "tqdm>=4.66",
        "transformers>=5.17,<6",
        "triton>=3.6",
        "typer>=0.16",
        "xxhash>=3",
    ],
    extras_require={
        "flash-attn": ["flash-attn-4>=4.0.0b43"],
        "dev": ["hypothesis", "mypy", "pytest", "pytest-xdist", "ruff", "trl>=1.21", "types-PyYAML"],
    },
    entry_points={"console_scripts": ["pvminer-fast=pvminer_fast.cli:main"]},
)
