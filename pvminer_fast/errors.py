"""The errors that users see."""

STOPPED_STATUS = 75  # EX_TEMPFAIL: nothing is wrong, and the same command resumes


class UserError(Exception):
    """A mistake that the user can mend. Its message names the file, row or key and the remedy, and no patient text."""


class Stopped(UserError):
    """A signal asked for the stop. The command ends with `STOPPED_STATUS`."""

    def __init__(self, where: str) -> None:
        super().__init__(f"Stopped by a signal {where}. Run the same command again to resume.")
