"""What one tenant of a shared service can neither learn nor take."""

import asyncio
import json

import pytest
from lineups import Hosting, ask, revision
from scripted import answers, hangs
from stack import CHAT, SHORT, bearer, chat, message, until

from tailcut.core.endings import RequestError
from tailcut.router.admit.access import Access

KEYS = """
keys:
  - {key: secret-of-web, tenant: web}
  - {key: secret-of-web-2, tenant: web}
  - {key: secret-of-jobs, tenant: jobs}
  - {key: secret-of-red, tenant: red, cacheGroup: web}
  - {key: secret-of-blue, tenant: blue, cacheGroup: web}
  - {key: secret-of-trial, tenant: trial, maxTokens: 10, maxConcurrent: 3}
"""
COMPLETIONS, COHERE = "/v1/completions", "/cohere/v2/chat"


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return path


@pytest.fixture
async def worker(stack):
    return await stack.scripted(answers({"usage": {"cached_tokens": 720}}))


@pytest.fixture
async def router(stack, keys, worker, tmp_path):
    return await stack.router({"short": worker}, files={"keys": keys, "request_log": tmp_path / "log"})


async def test_only_one_tenant_or_one_cache_group_shares_a_salt_and_none_can_be_forged(router, worker):
    async def salt(name, **fields):
        await router.post(chat(SHORT, **fields), headers=bearer(name))
        return worker.bodies[-1]["cache_salt"]

    web, jobs, red = await salt("web"), await salt("jobs"), await salt("red")
    assert (await salt("web-2"), await salt("blue"), await salt("web", cache_salt=None)) == (web, red, web)
    assert await salt("web", cache_salt="") == web
    chosen = [await salt("jobs", cache_salt=web), await salt("web", cache_salt=web)]
    assert len({web, jobs, red, *chosen}) == 5
    await router.grpc.Complete(
        message(SHORT, extra={"cache_salt": web}), metadata=list(bearer("jobs").items())
    )
    assert worker.bodies[-1]["cache_salt"] == chosen[0]


async def test_a_tenant_finds_its_own_prompt_cached_on_any_fleet_and_never_anothers(stack, keys):
    router = await stack.router({"short": [await stack.sim() for _ in range(3)]}, files={"keys": keys})
    found = []
    for name in ("web", "jobs", "web-2", "jobs"):
        _, body = await router.post(chat("A long template. " * 400, max_tokens=1), headers=bearer(name))
        found.append(json.loads(body)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0)
    assert found == [False, False, True, True]


@pytest.mark.parametrize(("path", "shown"), [(CHAT, 720), (COHERE, None)])
async def test_a_route_that_ignores_the_salt_does_not_say_what_was_cached(router, path, shown):
    _, body = await router.post(chat(SHORT), path, headers=bearer("web"))
    assert json.loads(body)["usage"]["cached_tokens"] == shown


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"kv_transfer_params": {"remote_host": "elsewhere"}}, 400),
        ({"ec_transfer_params": {}}, 400),
        ({"vllm_xargs": {"kv_transfer_params": "{}"}}, 400),
        ({"lora_path": "/etc"}, 400),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "uuid": "theirs"}]}]}, 403),
        ({"messages": [{"role": "tool", "output": [{"type": "input_image", "uuid": "theirs"}]}]}, 403),
        ({"documents": [{"uuid": "of a text"}]}, 200),
        ({"kv_transfer_params": None, "vllm_xargs": {"own": 1}}, 200),
    ],
)
async def test_no_client_sets_what_reaches_into_another_request(router, worker, fields, status):
    reply, _ = await router.post(chat(SHORT) | fields, headers=bearer("web"))
    assert (reply.status, len(worker.bodies)) == (status, status == 200)


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        (CHAT, {"max_tokens": 5, "n": 2}, 200),
        (CHAT, {"max_tokens": 10, "n": 2}, 403),
        (CHAT, {"max_tokens": 5000, "max_completion_tokens": 5}, 403),
        (COHERE, {"max_tokens": 5000, "max_completion_tokens": 5}, 403),
        (COHERE, {"max_completion_tokens": 5}, 403),
        (COMPLETIONS, {"max_tokens": 10, "prompt": ["a", "b"]}, 403),
        (COMPLETIONS, {"max_tokens": 10, "prompt": "a", "best_of": 2}, 403),
        (COMPLETIONS, {"max_tokens": 1, "prompt": ["a"] * 4}, 403),
    ],
)
async def test_a_keys_limits_count_every_answer_that_the_engine_would_write(router, path, fields, status):
    assert (await router.post(chat(SHORT) | fields, path, headers=bearer("trial")))[0].status == status


async def test_a_batch_of_texts_takes_as_much_of_max_concurrent(router, worker):
    worker.script = hangs
    embedding = asyncio.create_task(
        router.post({"input": ["a"] * 256}, "/v1/embeddings", headers=bearer("trial"))
    )
    await until(lambda: worker.bodies)
    async with asyncio.timeout(5):
        assert (await router.post(chat(SHORT, max_tokens=1), headers=bearer("trial")))[0].status == 429
    embedding.cancel()


async def test_the_admin_ports_timelines_name_nobody_and_the_log_has_no_hash_of_a_word(router, tmp_path):
    await router.post(chat(SHORT), headers=bearer("jobs"))
    await until(lambda: (tmp_path / "log").read_text())
    logged, shown = json.loads((tmp_path / "log").read_text()), await router.admin("/requests")
    assert (logged["tenant"], logged["client"], logged.get("features")) == ("jobs", "127.0.0.1", None)
    assert ("jobs" in shown, json.loads(shown).get("client", "")) == (
        False,
        "",
    )


def works(access, name):
    try:
        return access.authenticate(bearer(name)).key is not None
    except RequestError:
        return False


@pytest.mark.parametrize(
    ("edited", "named"),
    [
        (
            "keys:\n  - {key: secret-of-web, tenant: web, maxToken: 5}",
            "keys.0.maxToken: there is no such field",
        ),
        ("keys:\n  - {key: secret-of-web, tenant: web}\nversion: 2", "version"),
        ("keys:\n  - {key: secret-of-web, tenant: web\n# - {key: secret-of-jobs, tenant: jobs}", "YAML"),
        ("keys:\n  - {key: secret-of-web, tenant: web}  # caf\xe9", "UTF-8"),
    ],
)
def test_a_key_that_has_left_the_file_stops_working_whatever_else_is_wrong(keys, edited, named):
    access = Access([keys])
    keys.write_text(edited, "latin-1")
    access.reload()
    access.reload()
    assert [works(access, name) for name in ("web", "web-2", "jobs")] == [True, False, False]
    assert named in access.problem


def test_no_key_works_once_the_file_is_gone(keys):
    access = Access([keys])
    keys.unlink()
    access.reload()
    assert works(access, "web")
    access.reload()
    assert not works(access, "web")


async def test_a_router_with_no_keys_still_asks_for_a_services_own(stack, keys):
    hosting = Hosting()
    hosting.whole.access.guard("chat", [keys])
    for service, model in (("chat", "guarded"), ("other", "open")):
        await hosting.line_up(revision(model), service=service)
        await hosting.workers(service, **{model: await stack.sim(model=model)})
    router = await stack.serve(hosting.whole)
    calls = [("open", None), ("guarded", None), ("guarded", bearer("nobody")), ("guarded", bearer("web"))]
    assert [(await ask(router, model, headers=key))[0] for model, key in calls] == [200, 401, 401, 200]
    assert list(router.models) == ["open"]


async def test_a_worker_that_still_demands_the_generated_key_is_shown_it(stack, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "generated")
    monkeypatch.setenv("TAILCUT_GENERATED_WORKER_KEY", "generated")
    router = await stack.router({"short": await stack.sim()})
    assert (await router.post(chat(SHORT)))[0].status == 200
