"""A model as its user holds it: whether a tree gives its own results, and lending it our attention for one pass."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from pvminer_fast.errors import UserError
from pvminer_fast.models import delta_net, tree_forward
from pvminer_fast.models.families import LOGIT_CAP, Family
from pvminer_fast.models.multimodal import DECODER, WRAPPERS, text_settings
from pvminer_fast.models.support import check_tree
from pvminer_fast.models.transformers_private import with_attention


class HeldModel(NamedTuple):
    family: Family
    decoder: Any
    head: Tensor
    logit_cap: float | None

    @classmethod
    def of(cls, model: Any) -> "HeldModel":
        """Refuse whatever the model's own forward would do that its decoder and a plain head do not."""
        model = _without_peft(model)
        if not isinstance(model, transformers.PreTrainedModel):
            raise UserError(
                f"Give a transformers or PEFT model. The work of a {type(model).__name__} would be skipped."
            )
        settings = model.config.to_dict()
        family = check_tree(settings)
        wrapped = model.config.model_type in WRAPPERS
        classes = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if wrapped else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        stock = classes[type(model.config)]
        if type(model).forward is not stock.forward:
            raise UserError(f"A {type(model).__name__} has a forward of its own. Give a {stock.__name__}.")
        weights = list(model.parameters())
        # FSDP's have placements, and ZeRO-3's are empty.
        if (
            any(hasattr(weight, "placements") or not weight.numel() for weight in weights)
            or len({weight.device for weight in weights}) > 1
        ):
            raise UserError(
                "The model's weights are sharded, spread or offloaded. Give one that is whole on one device."
            )
        if any(isinstance(module, nn.Dropout) and module.training and module.p for module in model.modules()):
            raise UserError(
                "Answers that share tokens cannot each have their own dropout. Set it to 0, or call eval()."
            )
        decoder = model.get_submodule(DECODER if wrapped else family.decoder)
        cap = text_settings(settings).get(LOGIT_CAP) if family.caps_logits else None
        return cls(family, decoder, _head_weight(model.get_submodule(family.head)), cap)

    @property
    def config(self) -> Any:
        return self.decoder.config

    def __call__(self, **arguments: Any) -> Any:
        """Call the decoder with the attention and recurrence of `arguments["attend"]`.

        Activation checkpointing runs a layer again in backward. So the hooks stay for as long as autograd holds
        `attend`, and act only on calls that carry it.
        """
        attend, config = weakref.ref(arguments["attend"]), self.decoder.config
        ours = with_attention(config, tree_forward.NAME)
        attending = [self.decoder]  # transformers runs a layer's own hooks outside its checkpoint
        for layer in self.decoder.layers:
            if module := getattr(layer, self.family.recurrent, None):
                lent = module.forward if isinstance(module.forward, _LentForward) else _LentForward(module)
                lent.passes += 1
                weakref.finalize(attend(), lent.end_pass)
            else:
                attending.append(layer.get_submodule(self.family.attention))
        for module in attending:
            before = module.register_forward_pre_hook(partial(_use, ours, attend), with_kwargs=True)
            after = module.register_forward_hook(
                partial(_use, module.config, attend), with_kwargs=True, always_call=True
            )
            weakref.finalize(attend(), _remove, before, after)
        return self.decoder(**arguments)


class _LentForward:
    """Stands in for a recurrent module's forward until the last of our passes is gone. A hook would come too late."""

    def __init__(self, module: Any) -> None:
        self._module, self._own, self._patched, self.passes = module, module.forward, "forward" in vars(module), 0
        module.forward = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        forward = partial(delta_net.forward, self._module) if "attend" in keywords else self._own
        return forward(*arguments, **keywords)

    def end_pass(self) -> None:
        self.passes -= 1
        if not self.passes:
            del self._module.forward
            if self._patched:
                self._module.forward = self._own


def _use(
    config: Any, attend: weakref.ref[Any], module: Any, _: object, keywords: dict[str, Any], *output: object
) -> None:
    if keywords.get("attend", module) is attend():
        module.config = config


def _remove(*hooks: Any) -> None:
    for hook in hooks:
        hook.remove()


def _without_peft(model: Any) -> Any:
    for config in getattr(model, "peft_config", {}).values():
        # Other methods add tokens, or have PEFT's own forward look at whole sequences.
        if config.peft_type not in ("LORA", "IA3") or getattr(config, "alora_invocation_tokens", None):
            raise UserError("Of PEFT's methods, only LoRA (but not activated LoRA) and IA3 work on a tree.")
    import peft

    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def _head_weight(head: Any) -> Tensor:
    from peft.utils import ModulesToSaveWrapper

    if isinstance(head, ModulesToSaveWrapper):
        active = (
            [] if head.disable_adapters else [name for name in head.active_adapters if name in head.modules_to_save]
        )
        head = head.modules_to_save[active[0]] if active else head.original_module
    if type(head) is not nn.Linear or head.bias is not None:
        raise UserError("The fused head needs a plain `lm_head`, without a bias, an adapter or quantisation.")
    return head.weight
