"""What an adapter or a model that we saved remembers of its training."""

from pathlib import Path
from typing import Literal, Self

from pvminer_fast.annotations.prompt_record import PromptRecord
from pvminer_fast.config.pipeline import AGREEMENT, VoteRule
from pvminer_fast.errors import UserError
from pvminer_fast.files.records import Record

RECORD_FILE = "pvminer.json"
EXPORT_FILE = "export.json"  # lists the files of an export, so that only an earlier export is ever replaced


class ModelRecord(Record):
    base: str | None = None  # of an adapter: the digest of the weights that it was trained on
    quantize: Literal["nf4"] | None = None  # of an adapter: how those weights were held
    prompt: PromptRecord = PromptRecord()
    vote: VoteRule | None = None  # that did best on validation

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / RECORD_FILE
        try:
            return cls.load(path) if path.exists() else None
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"model: {path} is damaged. Copy it again, or remove it and give the prompt's options."
            ) from None

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(self.as_json(), encoding="utf-8")


def vote_rule(wanted: Literal["auto"] | VoteRule, record: ModelRecord | None) -> VoteRule:
    return ((record and record.vote) or AGREEMENT) if wanted == "auto" else wanted
