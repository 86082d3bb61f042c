import json
import random

import pytest
from commands import tailcut

from tailcut.core.files.spec import load_spec

FLAGS = "--model", "org/Model-8B", "--gpu", "H100=2.50"


def trace(path, lengths, rate, count=1500):
    rng, at = random.Random(0), 0
    rows = (f"{(at := at + rng.expovariate(rate)):.3f};300;{rng.choice(lengths)}\r\n" for _ in range(count))
    path.write_text(
        "\ufeffTime (s);Input Tokens;Output Tokens\r\n" + "".join(rows) + "soon;1;1\r\n", newline=""
    )
    return path


def test_it_prints_a_service_that_loads_and_names_bad_lines(tmp_path):
    result = tailcut("plan", trace(tmp_path / "t.csv", [5, 40, 900], 50), *FLAGS, "--gpu", "h200=99")
    (tmp_path / "s.yaml").write_text(result.stdout)
    spec = load_spec(tmp_path / "s.yaml")
    assert (spec.model, spec.scaling.gpu_price_per_hour, "line 1502" in result.stderr) == (
        "org/Model-8B",
        2.5,
        True,
    )
    assert ("# one shared pool" in result.stdout, sum(pool.min_replicas for pool in spec.pools) > 1) == (
        True,
        True,
    )


def test_it_says_when_pools_will_not_help(tmp_path):
    said = json.loads(tailcut("plan", trace(tmp_path / "t.csv", [100], 2, 300), *FLAGS, "--json").stdout)
    assert (said["pools_help"], "will not help" in said["verdict"], said["fixed"]["meets_objective"]) == (
        False,
        True,
        True,
    )
    assert (len(said["service"]["spec"]["pools"]), said["fixed"]["cost_per_hour"]) == (1, 2.5)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--gpu", "h100"], "price"),
        (["--gpu", "v100=1"], "no GPU profile"),
        (["--objective", "fast"], "preset"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, named):
    assert named in tailcut("plan", trace(tmp_path / "t.csv", [9], 2, 20), *FLAGS, *flags).stderr
