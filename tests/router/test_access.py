import asyncio
import json
import logging
import ssl
import subprocess

import aiohttp
import grpc
import pytest
from commands import tailcut
from stack import CHAT, SHORT, bearer, chat, message, until

from tailcut.router.admit.access import Access
from tailcut.v1.inference_pb2_grpc import InferenceStub

KEYS = """
keys:
  - {key: secret-of-web, tenant: web, highestPriority: -1}
  - {key: secret-of-jobs, tenant: jobs, highestPriority: 5, maxConcurrent: 1}
  - {key: secret-of-trial, tenant: trial, requestsPerMinute: 2, maxTokens: 10}
"""


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return path


@pytest.mark.parametrize(
    ("headers", "fields", "status", "code"),
    [
        ({}, {}, 401, "UNAUTHENTICATED"),
        (bearer("nobody"), {}, 401, "UNAUTHENTICATED"),
        (bearer("web"), {"priority": -1}, 200, "OK"),
        ({"x-api-key": "secret-of-web"}, {}, 200, "OK"),
        (bearer("web"), {"priority": -2}, 403, "PERMISSION_DENIED"),
        (bearer("jobs"), {"priority": 1}, 403, "PERMISSION_DENIED"),
        (bearer("trial"), {"max_tokens": 11}, 403, "PERMISSION_DENIED"),
        (bearer("trial"), {"max_tokens": 10}, 200, "OK"),
    ],
)
async def test_both_apis_apply_the_same_rules(stack, keys, headers, fields, status, code):
    router = await stack.router({"short": await stack.sim()}, files={"keys": keys})
    assert (await router.post(chat(SHORT, **fields), headers=headers))[0].status == status
    call = router.grpc.Complete(message(SHORT, **fields), metadata=list(headers.items()))
    assert (await call.code()).name == code


async def test_only_health_is_open_and_a_strangers_large_body_is_not_read(stack, keys):
    router = await stack.router({"short": await stack.sim()}, files={"keys": keys})
    assert [(await router.http.get(path)).status for path in ("/health", "/v1/models")] == [200, 401]
    assert await router.grpc.Predict(message(SHORT)).code() == grpc.StatusCode.UNAUTHENTICATED
    reader, writer = await asyncio.open_connection("127.0.0.1", router.ports.http)
    writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 9000000\r\n\r\n")
    assert b" 401 " in await reader.readline()
    writer.close()


async def test_a_key_has_its_limits(stack, keys):
    router = await stack.router({"short": await stack.sim(speed=100)}, files={"keys": keys})
    held = await router.hold(headers=bearer("jobs"))
    reply, body = await router.post(chat(SHORT), headers=bearer("jobs"))
    assert (reply.status, b"1 requests at once" in body) == (429, True)
    held.close()
    await until(lambda: router.idle)
    assert (await router.post(chat(SHORT), headers=bearer("jobs")))[0].status == 200
    replies = [(await router.post(chat(SHORT, max_tokens=1), headers=bearer("trial")))[0] for _ in range(3)]
    assert ([reply.status for reply in replies], "retry-after" in replies[-1].headers) == (
        [200, 200, 429],
        True,
    )


async def test_keys_rotate_without_a_restart(stack, keys, caplog):
    router = await stack.router({"short": await stack.sim()}, files={"keys": keys})
    keys.write_text("keys: [{key: secret-of-new, tenant: web}]")
    while (await router.post(chat(SHORT), headers=bearer("new")))[0].status != 200:
        await asyncio.sleep(0.05)
    assert (await router.post(chat(SHORT), headers=bearer("web")))[0].status == 401
    assert "secret-of" not in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "keys: [{key: secret-of-a}]",
        "secret-of-a: web",
        "keys: [{key: secret-of-a, tenant: a, secret-of-b: 1}]",
    ],
)
def test_an_error_in_the_keys_file_never_quotes_a_key(keys, text):
    keys.write_text(text)
    problem = Access([keys]).problem
    assert ("keys.yaml" in problem, "secret-of" in problem) == (True, False)


async def test_no_key_or_text_reaches_a_worker_log_metric_or_page(stack, keys, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "tailcut")
    monkeypatch.setenv("TAILCUT_WORKER_KEY", "the-workers-own")
    worker = await stack.scripted()
    router = await stack.router({"short": worker}, files={"keys": keys, "request_log": tmp_path / "log"})
    await router.post(
        chat("a confidence", stream=True), headers=bearer("web") | {"x-api-key": "secret-of-web"}
    )
    assert worker.headers[0]["authorization"] == "Bearer the-workers-own"
    pages = [await router.admin(path) for path in ("/metrics", "/stats", "/requests")]
    told = "".join([str(worker.headers), caplog.text, (tmp_path / "log").read_text(), *pages])
    assert ("secret-of" in told, "confidence" in told, json.loads(pages[-1])["ending"]) == (
        False,
        False,
        "completed",
    )


def certify(folder):
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    made = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    kind = ["-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    subprocess.run(["openssl", "req", *kind, *names, *made], check=True, capture_output=True)
    return (folder / "tls.crt").read_text()


async def test_both_ports_take_only_tls_and_follow_the_certificate(stack, tmp_path):
    certify(tmp_path)
    router = await stack.router({"short": await stack.sim()}, files={"tls": tmp_path})
    renewed = certify(tmp_path)
    router.whole.tls.reload()
    async with aiohttp.ClientSession(f"https://127.0.0.1:{router.ports.http}") as http:
        reply = await http.post(
            CHAT, json=chat(SHORT, stream=True), ssl=ssl.create_default_context(cadata=renewed)
        )
        assert (await reply.read()).endswith(b"[DONE]\n\n")
    trusting = grpc.ssl_channel_credentials(renewed.encode())
    async with grpc.aio.secure_channel(
        f"127.0.0.1:{router.ports.grpc}", trusting, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        assert (await InferenceStub(channel).Complete(message(SHORT))).text
    flags = "--address", f"127.0.0.1:{router.ports.grpc}", "--ca", tmp_path / "tls.crt"
    assert "[simulated]" in (await asyncio.to_thread(tailcut, "ask", SHORT, *flags)).stdout
    with pytest.raises(aiohttp.ClientError):
        await router.post(chat(SHORT))
    assert await router.grpc.Complete(message(SHORT)).code() == grpc.StatusCode.UNAVAILABLE
