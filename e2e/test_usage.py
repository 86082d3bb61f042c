"""`tailcut usage` against real Prometheus."""

import asyncio
import contextlib
import csv
import io
import json
import subprocess
import time
import urllib.request
from collections import Counter

import aiohttp
import isolated
import pytest
from commands import serving, tailcut
from stack import CHAT, bearer, chat, chunks_of

URL = "http://127.0.0.1:9090"
KEYS = "keys: [{key: secret-of-web, tenant: web}, {key: secret-of-jobs, tenant: '-2-3'}]"
isolated.require()


@contextlib.contextmanager
def prometheus(folder, **config):
    (folder / "p.yml").write_text(json.dumps(config))
    flags = "--config.file=p.yml --storage.tsdb.path=data --storage.tsdb.retention.time=10y"
    with subprocess.Popen(
        ["prometheus", *flags.split(), "--web.listen-address=127.0.0.1:9090"], cwd=folder
    ) as process:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{URL}/-/ready"):
                    break
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def usage(*flags):
    result = tailcut("usage", "--prometheus", URL, *flags)
    assert result.returncode == 0, result.stderr
    return result


async def test_usage_is_what_clients_received_across_a_rolling_restart(stack, tmp_path):
    worker, received, ports = await stack.sim(64), Counter(), []
    (tmp_path / "keys.yaml").write_text(KEYS)
    routers = {}

    async def start(number):
        flags = "--http-port", 8000 + number, "--admin-port", 9100 + number, "--grpc-port", 0
        running = serving(
            "route", "--worker", worker.url, "--slots", 32, "--api-keys", tmp_path / "keys.yaml", *flags
        )
        await asyncio.to_thread(running.__enter__)
        routers[number] = running
        ports.append(8000 + number)

    async def stop(number):
        ports.remove(8000 + number)
        await asyncio.to_thread(routers.pop(number).__exit__, None, None, None)

    async def client(http, name):
        for turn in range(1 << 30):
            if not ports:
                return
            body = chat(f"Say {20 + turn % 50} tokens.", stream=True, stream_options={"include_usage": True})
            url = f"http://127.0.0.1:{ports[turn % len(ports)]}{CHAT}"
            async with http.post(url, json=body, headers=bearer(name)) as reply:
                given = chunks_of(await reply.read())[-1]["usage"]
            received[name, "prompt_tokens"] += given["prompt_tokens"]
            received[name, "output_tokens"] += given["completion_tokens"]

    job = {"job_name": "chat", "static_configs": [{"targets": [f"127.0.0.1:{9100 + n}" for n in range(3)]}]}
    with prometheus(tmp_path, scrape_configs=[job | {"scrape_interval": "3s"}]):
        try:
            await asyncio.gather(start(0), start(1))
            async with aiohttp.ClientSession() as http:
                clients = asyncio.gather(*(client(http, name) for name in ("web", "web", "jobs")))
                # One comes back at a new address, as a pod does, and one at an old one.
                for action, number in [(start, 2), (stop, 0), (start, 0), (stop, 1)]:
                    await asyncio.sleep(8 if action is start else 0.5)
                    await action(number)
                await asyncio.sleep(4)
                await asyncio.gather(stop(0), stop(2), clients)
        finally:
            await asyncio.gather(*map(stop, list(routers)))
        rows = json.loads(usage("--since", "1h", "--json").stdout)["usage"]
        names = {"web": "web", "-2-3": "jobs"}
        counted = {
            (names[r["tenant"]], kind): r[kind] for r in rows for kind in ("prompt_tokens", "output_tokens")
        }
        assert counted == received
        assert [row["tenant"] for row in csv.DictReader(io.StringIO(usage("--csv").stdout))] == [
            "'-2-3",
            "web",
        ]
        table = usage("--gpu-price", "3600").stdout
        assert (f"{received['web', 'output_tokens']:,}" in table, "cost" in table) == (True, True)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Four hours of a token a minute on each router. One restarts after 90 minutes, one is new after two
    hours, and one had run for long when Prometheus first saw it, after three."""
    folder, first_s = tmp_path_factory.mktemp("history"), 1_767_225_600  # 2026-01-01
    lines = []
    for metric in ("tailcut_tenant_tokens_total", "tailcut_start_time_seconds"):
        for router, seen_from, starts in (("a", 0, [-500, 90]), ("b", 121, [120]), ("c", 180, [-500])):
            for minute in range(seen_from, 241):
                started = max(start for start in starts if start < minute)
                labels, value = f'instance="{router}"', first_s + 60 * started
                if metric.endswith("total"):
                    labels, value = f'{labels},tenant="{router}",model="m",kind="output"', minute - started
                lines.append(f"{metric}{{{labels}}} {value} {first_s + 60 * minute - 1}")
    (folder / "history").write_text("\n".join([*lines, "# EOF\n"]))
    subprocess.run(
        ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history", "data"], cwd=folder, check=True
    )
    with prometheus(folder):
        yield


def output(since, until, *flags):
    result = usage("--since", f"2026-01-01T{since}", "--until", f"2026-01-01T{until}", "--json", *flags)
    return {row["tenant"]: row["output_tokens"] for row in json.loads(result.stdout)["usage"]}, result.stderr


def test_periods_that_adjoin_add_up_over_restarts_and_what_prometheus_missed_is_said(history):
    assert output("00:30", "01:30") == ({"a": 60}, "")
    assert output("01:30", "02:30") == ({"a": 60, "b": 30}, "")
    rows, warning = output("00:30", "04:00")
    assert (rows, "1 of the routers ran before" in warning) == ({"a": 210, "b": 120, "c": 60}, True)
    assert output("00:30", "04:00", "--match", 'tenant="b"') == ({"b": 120}, "")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--since", "yesterday"], "--since takes a time ago"),
        (["--since", "1h", "--until", "2h"], "the period is empty"),
        (["--since", "1h"], "does it scrape"),
        (["--match", "tenant=="], "Prometheus refused the query"),
        (["--prometheus", f"{URL}/elsewhere"], "is it Prometheus?"),
        (["--prometheus", "http://127.0.0.1:1"], "cannot reach Prometheus"),
    ],
)
def test_a_mistake_is_named(history, flags, said):
    result = tailcut("usage", "--prometheus", URL, *flags)
    assert (result.returncode, said in result.stderr, "Traceback" in result.stderr) == (1, True, False)
