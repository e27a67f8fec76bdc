"""The one error that users see."""


class UserError(Exception):
    """A mistake that the user can mend. Its message names the file, row or key and the remedy, and no patient text."""
