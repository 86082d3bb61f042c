"""`tailcut batch`, as a process, against a real router."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web
from commands import TAILCUT
from openai.types.chat import ChatCompletion
from scripted import answers
from stack import CHAT, SHORT, chat, until

from tailcut.core.http.client import Origin
from tailcut.tools.batch import job, results
from tailcut.tools.batch.rows import read_rows


def row(number, text=SHORT, **changes):
    request = {"custom_id": f"row-{number}", "method": "POST", "url": CHAT, "body": chat(text, model="m")}
    return json.dumps(request | changes, ensure_ascii=False)


class Batch:
    def __init__(self, folder):
        self.file, self.out = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.file.write_text("".join(f"{line}\n" for line in lines), errors="surrogateescape")

    async def start(self, server, *flags):
        words = "batch", self.file, "--out", self.out, "--url", server.url, *flags
        pipe = asyncio.subprocess.PIPE
        return await asyncio.create_subprocess_exec(*TAILCUT, *map(str, words), stdout=pipe, stderr=pipe)

    async def run(self, server, *flags):
        process = await self.start(server, *flags)
        self.said, self.complained = (text.decode() for text in await process.communicate())
        return process.returncode

    @property
    def results(self):
        return [json.loads(line) for line in self.out.read_bytes().splitlines()]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


async def test_rows_run_as_flex_work_and_a_bad_one_fails_alone_with_its_line_and_cause(stack, batch):
    router = await stack.router({"short": await stack.sim()})
    batch.write(
        row(1, body=chat(SHORT, stream=True)),
        "",
        '{"custom_id": "cut", ',
        row(4, url="/v1/files"),
        row(1),
        row(6, body=chat(SHORT, model="\x1b[2Jother")),
        row(7, "caf\udce9"),
        row(8, custom_id=None),
        row(9, url="/v1/completions", body={"prompt": "Hi", "max_tokens": 3}),
    )
    assert await batch.run(router) == 1
    answers = {each["custom_id"]: each["response"] for each in batch.results if each["error"] is None}
    errors = {each["error"]["line"]: each["error"]["message"] for each in batch.results if each["error"]}
    assert (set(answers), len({each["id"] for each in batch.results})) == ({"row-1", "row-9"}, 8)
    assert ChatCompletion.model_validate(answers["row-1"]["body"]).choices[0].message.content
    causes = {3: "JSON", 4: "/v1/files", 5: "used on line 1", 6: "HTTP 404", 7: "UTF-8", 8: "custom_id"}
    assert {line: cause in errors[line] for line, cause in causes.items()} == dict.fromkeys(errors, True)
    assert "2 of 8 rows answered, 6 failed" in batch.said
    assert "\x1b" not in batch.complained
    assert 'tailcut_flex_requests_total{ending="completed"} 2' in await router.admin("/metrics")


async def test_killed_and_run_again_it_loses_and_doubles_no_row(stack, batch):
    answered, gate = [], asyncio.Event()

    async def script(request):
        if len(answered) >= 30:
            await gate.wait()
        answered.append(await request.json())
        return web.json_response({"choices": []})

    server = await stack.scripted(script)
    batch.write(*(row(n, f"question {n}") for n in range(100)))
    first = await batch.start(server, "--concurrency", 1)
    await until(lambda: server.open and len(answered) == 30)
    assert await batch.run(server) == 1
    assert "another tailcut batch is writing" in batch.complained
    first.kill()
    await first.communicate()
    await until(lambda: not server.open)
    batch.out.write_bytes(batch.out.read_bytes()[:-20])
    gate.set()
    await batch.run(server, "--json")
    assert json.loads(batch.said) == {"rows": 100, "answered": 100, "resumed": 29, "failed": 0}
    assert sorted(each["custom_id"] for each in batch.results) == sorted(f"row-{n}" for n in range(100))
    assert len(answered) == 101


async def test_a_mended_row_replaces_its_failure_and_a_file_saved_another_way_is_the_same(stack, batch):
    server = await stack.scripted(lambda request: asyncio.sleep(0, web.json_response({"choices": []})))
    batch.write(row(1, "naïve\u2028"), row(2, url="/wrong"))
    await batch.run(server)
    again = f"\r\n{row(2)}\r\n\r\n{row(1, 'naïve' + chr(0x2028)).replace('custom_id', 'Custom_ID')}"
    batch.file.write_bytes(gzip.compress(again.encode("utf-8-sig")))
    await batch.run(server)
    assert [(each["custom_id"], each["error"]) for each in batch.results] == [
        ("row-1", None),
        ("row-2", None),
    ]
    assert len(server.bodies) == 2


async def test_resuming_erases_failures_in_place_even_after_a_kill_halfway_through_that(stack, batch):
    server = await stack.scripted(answers({"choices": []}))
    batch.write(row(1, url="/wrong"), row(2), row(3, url="/wrong"), row(4))
    assert await batch.run(server, "--concurrency", 1) == 1
    before, inode = batch.out.read_bytes(), batch.out.stat().st_ino
    batch.out.write_bytes(b" " * 40 + before[40:].rstrip())
    batch.write(*map(row, range(1, 5)))
    assert await batch.run(server, "--concurrency", 1) == 0
    assert [each["custom_id"] for each in batch.results] == ["row-2", "row-4", "row-1", "row-3"]
    answer = before.splitlines()[3]
    assert (batch.out.stat().st_ino, batch.out.read_bytes().index(answer)) == (inode, before.index(answer))


async def test_large_rows_are_sent_only_as_many_at_once_as_a_router_has_room_for(stack, batch, monkeypatch):
    monkeypatch.setattr(job, "_MOST_BYTES_IN_FLIGHT", 250_000)
    at_once = []

    async def script(request):
        await asyncio.sleep(0.02)
        at_once.append(server.open)
        return web.json_response({"choices": []})

    server = await stack.scripted(script)
    batch.write(*(row(n, "x" * 100_000) for n in range(12)))
    with results.opened(batch.out, None) as output:
        await job.Job(Origin(server.url)).run(read_rows(batch.file), output, 512)
    assert (max(at_once) <= 3, len(batch.results)) == (True, 12)


async def test_no_room_is_waited_out_and_a_row_that_breaks_the_server_is_given_up(stack, batch):
    statuses = [429, 503, 429, 200]

    async def script(request):
        is_harmful = "harmful" in await request.text()
        return web.json_response({"choices": []}, status=500 if is_harmful else statuses.pop(0))

    server = await stack.scripted(script)
    batch.write(row(1), row(2, "harmful"))
    await batch.run(server)
    assert {each["custom_id"]: each["response"]["status_code"] for each in batch.results} == {
        "row-1": 200,
        "row-2": 500,
    }
    assert len(server.bodies) == 4 + 3


@pytest.mark.parametrize(
    ("kept", "named"),
    [
        ("my notes\n", "no batch output"),
        ('{"id":"batch_req_1","custom_id":"row-1","response":null,"error":null}\n', "lacks or has changed"),
    ],
)
async def test_a_file_that_is_not_this_batchs_output_is_left_as_it_is(stack, batch, kept, named):
    batch.write(row(1))
    batch.out.write_text(kept)
    assert await batch.run(await stack.scripted()) == 1
    assert (named in batch.complained, batch.out.read_text()) == (True, kept)
    assert sorted(path.name for path in batch.out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


async def test_a_missing_key_stops_it_before_any_row_has_failed(stack, batch, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: secret-of-jobs, tenant: jobs}]")
    router = await stack.router({"short": await stack.sim()}, files={"keys": keys})
    batch.write(row(1))
    assert (await batch.run(router), "API key" in batch.complained, batch.out.exists()) == (1, True, False)
    assert await batch.run(router, "--api-key", "secret-of-jobs") == 0


async def test_a_proxy_whose_service_is_down_fails_no_row(stack, batch):
    async def script(request):
        server.lists_models = len(server.bodies) > 4
        return web.json_response({"choices": []}, status=200 if server.lists_models else 502)

    server = await stack.scripted(script)
    batch.write(row(1))
    assert await batch.run(server) == 0
