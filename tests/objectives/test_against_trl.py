"""`dpo` and `ipo` against TRL's own trainer, on the same ids, with a policy that has left its reference."""

import pytest
import torch

from tests.support import lockstep

trl = pytest.importorskip("trl")


@pytest.mark.parametrize(("ours", "theirs"), [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_loss_and_gradients(one_rank, tiny_qwen, tmp_path, ours, theirs):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class OnIds(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    trainer, _ = lockstep.start({"model": str(tiny_qwen), "lora": None, "objective": {"name": ours}})
    first, _, third = trainer.steps()
    trainer.step(first)
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny_qwen).to(trainer.setup.device) for _ in range(2))
    policy.load_state_dict(lockstep.whole(trainer, "weight"), strict=False)
    before = lockstep.whole(trainer, "exp_avg")
    figures, after = trainer.step(third), lockstep.whole(trainer, "exp_avg")

    rows = [
        {"prompt_ids": each.prompt.tolist(), "chosen_ids": each.answers[0].ids.tolist(), "rejected_ids": ids.tolist()}
        for each in third.examples
        for ids, _ in each.answers[1:]
    ]
    on_cpu = not torch.cuda.is_available()
    settings = trl.DPOConfig(tmp_path, loss_type=theirs, beta=0.5, max_length=None, bf16=False, use_cpu=on_cpu)
    tokenizer = AutoTokenizer.from_pretrained(tiny_qwen)
    peer = OnIds(policy, reference, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    loss = peer.compute_loss(policy, peer._prepare_inputs(peer.data_collator(rows)))
    loss.backward()

    assert abs(figures["rewards/margins"]) > 0.1
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, parameter in policy.named_parameters():
        gradient = (after[name] - 0.9 * before[name]) / 0.1
        assert (gradient - parameter.grad).norm() <= 1e-4 * parameter.grad.norm() + 1e-7 * before[name].norm(), name
