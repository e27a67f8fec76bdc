"""A whole `run` that learns from samples, and its vote."""

import json
from pathlib import Path

import pytest
import yaml

import pvminer_fast
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.cli import main
from pvminer_fast.inference import exchange
from pvminer_fast.inference.votes import vote
from pvminer_fast.pipeline.results import Results
from tests.annotations.support import answer, read_jsonl, write_jsonl
from tests.support.plain_reward import BOOK

RIGHT = [("SDOH", "EconomicStability", "rent"), ("PartnershipPatient", "salutation", "Hello")]


@pytest.fixture
def half_right(monkeypatch):
    """Every sample has one of the two right triples, so that only a low share finds both."""

    def reply(own, request):
        own._under_way.pop(request.index)
        drawn = [Reply(answer(RIGHT[at % 2]), False) for at in range(len(request.rows))]
        return vote(drawn, BOOK, own._rule) if own._settings.samples else drawn[0]

    monkeypatch.setattr(exchange.Exchange, "reply", reply)


def test_the_best_rule_is_scored_on_test_stored_with_the_model_and_used_by_predict(small, tmp_path, half_right, capsys):
    gold = json.loads(answer(*RIGHT))["results"]
    rows = [{"text": f"Hello rent {'abcdefghij'[at] * 40}", "annotations": gold} for at in range(10)]
    small["data"]["train"], out = str(write_jsonl(tmp_path / "rent.jsonl", rows)), Path(small["output_dir"])
    small["objective"] = {"name": "reward", "samples": 2}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(small))
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--config", str(path)])

    results, said = Results.load(out / "results.json"), capsys.readouterr().out
    assert list(results.models) == ["sft", "reward"] and not (out / "pairs.jsonl").exists()
    assert [line["examples"] for line in read_jsonl(out / "reward/metrics.jsonl")] == [2, 2]
    assert results.vote.candidates == pytest.approx({"agreement": 2 / 3, "0.25": 1, "0.375": 1, "0.5": 1, "0.625": 0})
    assert (results.vote.rule, results.vote.test.against_baseline["triple"].f1) == (0.25, pytest.approx(1 / 3))
    assert results.vote.seconds > 0 < results.vote.greedy_seconds
    assert pvminer_fast.evaluate(out / "data/test.jsonl", out / "predictions/sft+vote-test.jsonl").mean_f1 == 1
    for text in (said, (out / "report.html").read_text()):
        assert "has a test mean F1 of 100.0 against 66.7 without it" in text and "SFT + reward" in text
    assert "For the vote, add --samples=8\n" in said and "vote on test" in said

    def triples(**options):
        return len(pvminer_fast.predict(out / "model", ["Hello rent"], max_new_tokens=2, **options)[0]["triples"])

    assert [triples(), triples(samples=4), triples(samples=4, vote="agreement")] == [1, 2, 1]
    assert pvminer_fast.run(small) == results
    assert pvminer_fast.run(small, "predict.vote=agreement").vote.candidates.keys() == {"agreement"}
    assert triples(samples=4) == 1
    assert pvminer_fast.run(small, "predict.samples=null").vote is None
