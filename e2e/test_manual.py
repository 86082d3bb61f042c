"""The commands of each page that needs no cluster, and the demo."""

import re

import manual
import pytest
from commands import tailcut

PAGES = [page for page in manual.PAGES if manual.script_of(page) and not manual.needs_a_cluster(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run_and_print_what_it_shows(page, tmp_path):
    manual.run(page, tmp_path)


def test_the_demos_race_ends_in_a_table_and_a_plot_that_say_simulated(tmp_path):
    said = tailcut("demo", "race", "--seconds", 3, "--plot", tmp_path / "race.svg", check=True).stdout
    assert re.search(r"Simulated GPUs.*LMetric +Tailcut.*questions, p95", said, re.DOTALL)
    assert "failed" not in said
    assert "Simulated GPUs" in (tmp_path / "race.svg").read_text()


def test_in_the_demo_questions_finish_before_essays_that_were_sent_earlier():
    said = tailcut("demo", "model", check=True).stdout.partition("in order of finishing")[2]
    order = re.findall(r"QUESTION|essay on", said)
    assert order.count("QUESTION") == 3
    assert "QUESTION" not in order[-3:]
