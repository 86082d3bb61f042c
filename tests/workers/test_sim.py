from dataclasses import replace

import corpus
import pytest
from stack import LONG, SHORT, chat

from tailcut.core.prompt import read_prompt
from tailcut.tools.readers.traffic import read_rows
from tailcut.workers.sim.lengths import Lengths
from tailcut.workers.sim.profile import Profile, profiles
from tailcut.workers.sim.steps import Sequence, Steps

GPU = Profile(step_ms=10, token_ms=0.1, prefill_ms=0.1, kv_ms=1, pairs_ms=0, kv_tokens=100_000, gpus=1)


def endings(engine, sequences, *, jump=True):
    now, ended_at = 0.0, {}
    for sequence in sequences:
        engine.add(sequence)
    while steps := engine.plan():
        steps = steps if jump else 1
        now += engine.duration_s(steps)
        ended_at |= dict.fromkeys(engine.commit(steps)[1], now)
    assert engine.kv_tokens == 0
    return [ended_at[sequence] for sequence in sequences]


def test_one_answer_takes_its_prefill_and_a_step_for_each_further_token():
    prefill = 10 + 0.1 * 1000
    decode = (10 + 0.1 + 1.001) + (10 + 0.1 + 1.002)
    assert endings(Steps(GPU, 4), [Sequence(1000, 3, None)]) == [pytest.approx((prefill + decode) / 1000)]


def test_a_request_waits_for_a_slot_and_not_for_the_rest_of_the_batch():
    long, short, queued = endings(Steps(GPU, 2), [Sequence(10, n, None) for n in (100, 10, 10)])
    assert queued == pytest.approx(2 * short, rel=0.05)
    assert queued < long / 4


@pytest.mark.parametrize("kv_tokens", [100_000, 3500])
def test_jumping_over_like_steps_changes_no_time_even_when_kv_runs_out(kv_tokens):
    def times(jump):
        gpu = Profile(10, 0.1, 0.1, 1, 1, kv_tokens, 1)
        sizes = [(3000, 40), (50, 900), (700, 1500), (20, 1), (900, 1200)]
        return endings(Steps(gpu, 3), [Sequence(*size, None) for size in sizes], jump=jump)

    assert times(True) == pytest.approx(times(False))


def test_a_cached_prefix_is_not_computed_again():
    engine, blocks = Steps(GPU, 1), [(1, 900)]
    [cold], [warm] = (endings(engine, [Sequence(1000, 1, None, blocks)]) for _ in range(2))
    assert cold - warm == pytest.approx(0.090)


def test_a_very_long_prefill_takes_what_aiconfigurator_says():
    [seconds] = endings(Steps(profiles()["h100-8b"], 1), [Sequence(100_000, 1, None)])
    assert seconds == pytest.approx(6.047, rel=0.05)


def test_running_requests_store_a_common_prefix_once_and_push_the_cache_out():
    engine, blocks = Steps(replace(GPU, kv_tokens=2000), 8), [(1, 400), (2, 800)]
    together = [Sequence(1000, 50, None, blocks) for _ in range(4)]
    ended = endings(engine, together)
    assert max(ended) - min(ended) < 0.1
    assert engine.cache.find(blocks) == 800
    endings(engine, [Sequence(1500, 1, None)])
    assert engine.cache.find(blocks) == 400


def test_the_latest_request_is_preempted_when_kv_runs_out_and_still_gives_every_token():
    engine = Steps(replace(GPU, kv_tokens=1000), 8)
    sequences = [Sequence(300, 400, None) for _ in range(2)]
    first, second = endings(engine, sequences)
    assert engine.preemptions == 1
    assert second > 1.4 * first
    assert [sequence.generated for sequence in sequences] == [400, 400]


@pytest.mark.parametrize(("chunk", "passes"), [(None, False), (1024, True)])
def test_a_short_prompt_passes_a_long_one_only_with_a_threshold(chunk, passes):
    engine = Steps(replace(GPU, prefill_chunk_tokens=chunk), 8)
    long, short = endings(engine, [Sequence(20_000, 1, None), Sequence(100, 1, None)])
    assert (short < long / 5) == passes


def test_a_length_comes_from_the_file_then_from_the_prompt(tmp_path):
    rows, _ = read_rows(corpus.write(tmp_path / "f", [chat(SHORT, output_tokens=777)]), labelled=True)

    def length(text, known=()):
        return Lengths({row.prompt.digest: row.output_tokens for row in known}).of(
            read_prompt(chat(text), chat=True)
        )

    assert length(SHORT, rows) == 777
    assert length(SHORT) == length(SHORT) < 20
    assert (length(LONG, rows), length("Say 12 tokens")) == (2666, 12)
