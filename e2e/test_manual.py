"""The commands of each page that needs no cluster, and the demo."""

import re

import manual
import pytest
from commands import tailcut

PAGES = [page for page in manual.PAGES if manual.script_of(page) and not manual.needs_a_cluster(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run_and_print_what_it_shows(page, tmp_path):
    manual.run(page, tmp_path)


def test_the_demos_race_shows_what_pools_gain_and_is_the_same_every_time(tmp_path):
    flags = "--seconds", 30, "--plot", tmp_path / "race.svg"
    said, again = (tailcut("demo", "race", *flags, check=True).stdout for _ in range(2))
    assert said == again
    assert int(re.search(r"p99 is (\d+)%", said)[1]) < 75
    assert "Simulated GPUs" in (tmp_path / "race.svg").read_text()


def test_in_the_demo_questions_finish_before_essays_that_were_sent_earlier():
    said = tailcut("demo", "model", check=True).stdout.partition("in order of finishing")[2]
    order = re.findall(r"QUESTION|essay on", said)
    assert order.count("QUESTION") == 3
    assert "QUESTION" not in order[-3:]
