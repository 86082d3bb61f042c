import json
import shutil

import corpus
import pytest
from commands import FIXTURES, tailcut
from stack import LONG, SHORT, chat

from tailcut.core.errors import InputError
from tailcut.core.prompt import read_prompt
from tailcut.router.predict import folder
from tailcut.router.predict.model import Predictor
from tailcut.tools.readers.examples import read_examples


def test_train_eval_and_predict_on_a_few_hundred_rows(tmp_path):
    train = corpus.write(tmp_path / "train.jsonl", corpus.rows(300))
    held = corpus.write(tmp_path / "held.jsonl", corpus.rows(400, seed=1))
    assert tailcut("predictor", "train", train, "--out", tmp_path / "p").returncode == 0
    scores = json.loads(tailcut("predictor", "eval", held, "--predictor", tmp_path / "p", "--json").stdout)
    assert scores["tau"] > 0.6
    assert 0.8 <= scores["p90_coverage"] <= 0.97
    lines = tailcut("predictor", "predict", held, "--predictor", tmp_path / "p").stdout.splitlines()
    pools = dict(zip(("Label", "Summa", "Draft"), ("short", "medium", "long"), strict=True))
    expected = [pools[row["messages"][0]["content"][:5]] for row in corpus.rows(400, seed=1)]
    assert [json.loads(line)["pool"] for line in lines] == expected


def test_predict_keeps_a_line_for_a_bad_row(tmp_path):
    path = corpus.write(tmp_path / "rows.jsonl", [{"prompt": SHORT}, {"text": "?"}, chat(LONG)])
    result = tailcut("predictor", "predict", path)
    first, bad, last = map(json.loads, result.stdout.splitlines())
    assert (set(first), bad["line"], last["pool"]) == ({"tokens", "p90", "pool"}, 2, "long")
    assert (result.returncode, "line 2" in result.stderr) == (1, True)


def test_the_shipped_model_is_small_and_holds_no_pickle():
    files = list(folder.SHIPPED.iterdir())
    assert sum(file.stat().st_size for file in files) < 5e6
    assert {file.suffix for file in files} == {".json", ".gz", ".npz"}


def test_a_version_1_folder_predicts_what_it_did_when_it_was_stored():
    predictor = Predictor.load(FIXTURES / "predictor-v1")
    for line in (FIXTURES / "predictor-v1.jsonl").read_text().splitlines():
        row = json.loads(line)
        assert predictor.predict(read_prompt(row, chat=True))[:2] == (row["tokens"], row["p90"])


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("median.txt.gz", b"cut", "median.txt.gz is damaged"),
        ("manifest.json", b'{"version": 99}', "upgrade Tailcut"),
        ("manifest.json", b"", "not a usable predictor folder"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_with_the_cause(tmp_path, name, content, named):
    copy = shutil.copytree(FIXTURES / "predictor-v1", tmp_path / "p")
    (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=named):
        Predictor.load(copy)


QUESTION = chat("Name a colour.")
SHAPES = {
    "usage": QUESTION | {"usage": {"completion_tokens": 12}},
    "call": {
        "request": QUESTION,
        "response": {"choices": [{"message": {}}], "usage": {"completion_tokens": 12}},
    },
    "batch": {"body": QUESTION, "response": {"body": {"usage": {"output_tokens": 12}}}},
    "text": {"prompt": "Name a colour.", "completion": "blue" * 12},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Name a colour."}, {"from": "gpt", "value": "blue" * 12}]
    },
    "transcript": {"messages": [*QUESTION["messages"], {"role": "assistant", "content": "blue" * 12}]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_training_input_is_read_as_users_have_it(tmp_path, shape):
    examples, bad = read_examples(corpus.write(tmp_path / "rows", [SHAPES[shape], {"conversations": [7]}]))
    assert ([(e.tokens, e.uncut) for e in examples], [line for line, _ in bad.problems]) == (
        [(12, True)],
        [2],
    )


def test_a_version_1_request_log_trains_with_its_capped_answers_as_bounds():
    examples, bad = read_examples(FIXTURES / "request-log-v1.jsonl")
    assert ([(e.tokens, e.uncut) for e in examples], bool(bad)) == ([(5, True), (3, False)], False)


def test_eval_shows_the_baselines_and_plots(tmp_path):
    rows = corpus.write(tmp_path / "rows.jsonl", corpus.rows(50))
    assert "prompt length" in tailcut("predictor", "eval", rows, "--plot", tmp_path / "p.png").stdout
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_demanded_length_is_a_floor_and_a_mere_limit_is_not():
    texts = ["Describe Paris in 500 words.", "Name a city, in under 500 words."]
    demanded, limited = (
        Predictor.load().predict(read_prompt(chat(text), chat=True)).tokens for text in texts
    )
    assert demanded > 400 > limited
