"""What a worker holds in place of a model. It starts at once, as it imports no torch."""

import logging
import os
import signal

from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.errors import UserError


class StandIn:
    """Replies with the text and its own process id, and fails as `fault` says on the message whose id is 70."""

    def __init__(self, fault=None):
        self.fault = fault

    def replies(self, source, messages, prompter):
        for index, message in enumerate(messages):
            match self.fault if message.id == "70" else None:
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "raise":
                    raise ValueError(message.text)
                case "refuse":
                    raise UserError("70 is too long.")
                case "warn":
                    logging.getLogger("pvminer_fast.inference").warning("%s is odd.", message.id)
            yield index, Reply(f"{prompter.user_turn(message)} {os.getpid()}", False)
