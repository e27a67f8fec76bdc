"""A JSON file of ours with a format version."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from pvminer_fast.files.storage import check_version


class Record(BaseModel):
    format_version: int = 1

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = json.loads(path.read_bytes())
        check_version(path, stored["format_version"], cls.model_fields["format_version"].default)
        return cls.model_validate(stored)

    def as_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"
