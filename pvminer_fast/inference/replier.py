"""A loaded model that answers messages. torch is imported only when there is something to answer."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ModelSource

if TYPE_CHECKING:
    from pvminer_fast.inference.decoding import Decoder
    from pvminer_fast.models.merging import MergedModel

_MESSAGE_TOKENS = 512  # the storage that is planned for a message; longer ones make the batch smaller


class Replier:
    """Holds one base model, on `device` or else wherever it fits. Another adapter on it is merged in place."""

    def __init__(self, settings: PredictConfig, *, skip_too_long: bool = False, device: str | None = None) -> None:
        self._settings, self._skip_too_long, self._device = settings, skip_too_long, device
        self._loaded: tuple[MergedModel, Decoder] | None = None
        self.counts = Counter[str]()  # the decoder's, for the last call

    def replies(
        self,
        source: ModelSource,
        messages: Iterable[Message],
        prompter: Prompter,
        settings: PredictConfig | None = None,
    ) -> Iterator[tuple[int, Reply]]:
        """Each message's index and reply, as it finishes. Messages are taken a few hundred ahead.

        `settings` may change how answers are sampled.
        """
        import torch

        from pvminer_fast.inference.exchange import Exchange

        self._settings = settings or self._settings
        exchange = Exchange(source, prompter, self._settings, skip_too_long=self._skip_too_long)
        requests = exchange.requests(messages)  # reads the first of them, whose faults show before the model loads
        try:
            decoder = self._decoder(source)
            decoder.drafter = exchange.drafter() if self._settings.drafts else None
            decoder.temperature = self._settings.temperature if self._settings.samples else 1.0
            decoder.counts = self.counts = Counter()
            for request in decoder.decode(requests):
                yield request.index, exchange.reply(request)
        except torch.OutOfMemoryError:
            raise UserError("Out of GPU memory. Lower the batch size; the same command then continues.") from None

    def _decoder(self, source: ModelSource) -> "Decoder":
        from pvminer_fast.inference.decoding import Decoder
        from pvminer_fast.inference.sizing import SIZES
        from pvminer_fast.models.merging import MergedModel

        settings = self._settings
        if self._loaded is None or self._loaded[1].rows < (settings.samples or 1) or not self._loaded[0].become(source):
            self.close()
            merged = MergedModel(source, settings.precision, settings.kernels, self._device, _check_parity)
            rows = SIZES[merged.model.device.type].rows if settings.batch_size == "auto" else settings.batch_size
            rows, tokens = max(rows, settings.samples or 1), _MESSAGE_TOKENS + settings.max_new_tokens
            self._loaded = merged, Decoder(merged.model, rows, tokens, backend=merged.backend)
        return self._loaded[1]

    def close(self) -> None:
        """Give the model's memory back."""
        if self._loaded:
            import torch

            self._loaded = None
            gc.collect()
            torch.cuda.empty_cache()


def _check_parity(model: Any) -> None:
    from pvminer_fast.batching.hidden import tree_hidden
    from pvminer_fast.batching.parity import check_parity
    from pvminer_kernels import token_logprobs
    from pvminer_kernels.backend import send

    cap = ModelShape.from_config(model.config.to_dict()).logit_cap

    def logprobs(edges: Any) -> Any:
        head, hidden = (
            model.get_output_embeddings().weight,
            tree_hidden(model.get_decoder(), edges, model.device, backend="torch"),
        )
        return token_logprobs(hidden, head, send(edges.targets, head.device), "torch", cap)

    if len({weight.device for weight in model.parameters()}) == 1:  # a tree runs on one device
        check_parity(model, logprobs)
