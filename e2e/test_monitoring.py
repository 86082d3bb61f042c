"""The chart's alerts and dashboard, and `tailcut usage`, against real Prometheus; both pages in a browser."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import isolated
import pytest
import yaml
from commands import ROOT, tailcut
from stack import LONG, SHORT, chat, config_of
from turns import agent

from tailcut.core.target import DISCOVERED

FILES = ROOT / "charts/tailcut/files"
HOSTILE = "<img src=x onerror=\"document.title='taken'\">"
isolated.require()


@pytest.fixture
async def loaded(stack):
    """A router that is kept overloaded, while an agent takes turns."""
    config = config_of(model=DISCOVERED.weights, scaling={"gpuPricePerHour": 2})
    router = await stack.router(
        {pool: await stack.sim(model=HOSTILE) for pool in ("short", "medium", "long")}, config
    )

    async def client(number):
        for turn in range(1 << 30):
            text = [SHORT, f"Explain tides, part {turn}.", LONG][(number + turn) % 3]
            await router.post(chat(text, stream=True, max_tokens=300))

    async def sessions():
        for number in range(1 << 30):
            await agent(router, number, 4, turn_tokens=300, think_s=0.2)

    clients = asyncio.gather(*map(client, range(12)), sessions())
    while router.endings.total() < 200:
        await asyncio.sleep(0.1)
    yield router
    clients.cancel()
    await asyncio.wait([clients])


async def test_every_dashboard_query_and_recorded_rule_has_data(loaded, tmp_path):
    job = {"job_name": "chat", "static_configs": [{"targets": [f"127.0.0.1:{loaded.ports.admin}"]}]}
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (tmp_path / "p.yml").write_text(
        json.dumps({"global": every, "scrape_configs": [job], "rule_files": [str(FILES / "alerts.yaml")]})
    )
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    left = {
        t["expr"].replace("$job", "chat").replace("$__rate_interval", "1m").replace("$__range", "1m")
        for p in panels
        for t in p["targets"]
    }
    left |= {
        f'tailcut:p95_seconds{{measure="{measure}"}}' for measure in ("queue_wait", "first_token", "total")
    }
    left |= set(re.findall(r"tailcut_\w+", (FILES / "alerts.yaml").read_text()))
    flags = ["--config.file=p.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"]
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            for _ in range(20):
                await asyncio.sleep(3)
                for query in list(left):
                    async with loaded.http.get(
                        "http://127.0.0.1:9090/api/v1/query", params={"query": query}
                    ) as reply:
                        if any(row["value"][1] != "NaN" for row in (await reply.json())["data"]["result"]):
                            left.remove(query)
                if not left:
                    break
        finally:
            prometheus.terminate()
    assert left == set()


def waits(on_time):
    """A small tenant, beside a large one that is always on time."""
    counts = {("a", "on_time"): on_time, ("a", "late"): 100 - on_time, ("b", "on_time"): 9000}
    return {
        f'tailcut_tenant_objective_requests_total{{tenant="{tenant}",outcome="{outcome}"}}': f"0+{n}x20"
        for (tenant, outcome), n in counts.items()
    }


def endings(shed):
    return {
        'tailcut_requests_total{ending="completed"}': "0+1000x20",
        'tailcut_requests_total{ending="shed"}': f"0+{shed}x20",
    }


@pytest.mark.parametrize(
    ("series", "firing"),
    [
        (waits(90), "TailcutObjectiveMissed"),
        (endings(50), "TailcutRequestsFailing"),
        ({"tailcut_waiting_requests": "3x20", "tailcut_busy_slots": "0x20"}, "TailcutQueueStuck"),
        (waits(99) | endings(1) | {"tailcut_waiting_requests": "3x20", "tailcut_busy_slots": "8x20"}, None),
    ],
)
def test_each_alert_fires_when_it_should_and_only_then(tmp_path, series, firing):
    expected = [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else []
    check = {
        "expr": "count by (alertname) (ALERTS{alertstate='firing'})",
        "eval_time": "19m",
        "exp_samples": expected,
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": s, "values": v} for s, v in series.items()],
        "promql_expr_test": [check],
    }
    (tmp_path / "t.yml").write_text(
        yaml.safe_dump({"rule_files": [str(FILES / "alerts.yaml")], "tests": [case]})
    )
    result = subprocess.run(["promtool", "test", "rules", tmp_path / "t.yml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


async def shown(url, name, tmp_path):
    """The page as the browser has built it. Set SCREENSHOTS to a folder to keep a picture."""
    picture = Path(os.environ.get("SCREENSHOTS", tmp_path), f"{name}.png")
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", "--window-size=860,1500"]
    command = ["chromium", *flags, f"--screenshot={picture}", "--dump-dom"]
    dom = (await asyncio.to_thread(tailcut, url, command=command, timeout=90)).stdout
    assert (dom.count("<svg"), "<img" in dom, "&lt;img src=x" in dom) == (3, False, True)
    assert re.findall(r"<\w+[^>]* (?:src|href)=", dom) == []
    return dom


async def test_both_pages_draw_and_keep_text_as_text(loaded, tmp_path):
    live = await shown(f"http://127.0.0.1:{loaded.ports.admin}/", "live", tmp_path)
    assert ("<b>headroom</b>" in live, "slots in use" in live, "Kendall tau" in live) == (True, True, True)
    (tmp_path / "log").write_text(
        await loaded.admin("/requests") + json.dumps({"timestamp": 1, "timings_ms": {}, "ending": HOSTILE})
    )
    await asyncio.to_thread(tailcut, "explain", tmp_path / "log", "--html", tmp_path / "page.html")
    assert "<b>headroom</b>" in await shown((tmp_path / "page.html").as_uri(), "explain", tmp_path)
