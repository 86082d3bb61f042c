"""up, route and ask."""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from tailcut.cli.options import POLICIES, ApiKey, AsJson, Host, PredictorFolder
from tailcut.core import lifetime
from tailcut.core.files.keys import parse_keys
from tailcut.core.files.text import read_text
from tailcut.core.ports import GRPC_PORT, HTTP_PORT, url_of

if TYPE_CHECKING:
    from tailcut.router.wiring.serving import Ports

app = Typer()

HttpPort = Annotated[int, Option(min=0, max=65535, help="Port of the OpenAI API. 0 picks a free one.")]
GrpcPort = Annotated[int, Option(min=0, max=65535, help="Port of the gRPC API.")]
AdminPort = Annotated[
    int | None, Option(min=0, max=65535, help="Port of /metrics and the live page. Default: none.")
]
LogFile = Annotated[Path | None, Option(metavar="FILE", help="Append one JSON line a request, without text.")]
LogFeatures = Annotated[
    bool, Option(help="Log hashes of a prompt's words too, which training needs. They can be guessed back.")
]
State = Annotated[Path | None, Option(metavar="DIR", help="Keep what the predictor learns across restarts.")]
Keys = Annotated[Path | None, Option(metavar="FILE", help="Clients' API keys, as in docs/security.md.")]
TlsFolder = Annotated[
    Path | None, Option(metavar="DIR", help="Holds tls.crt and tls.key, for both client ports.")
]


def _checked(keys: Path | None) -> list[Path]:
    """A router goes on with a keys file that has a mistake in it, but does not start with one."""
    if keys:
        parse_keys(read_text(keys), keys)
    return [keys] if keys else []


async def _until_stopped(ports: "Ports", tls: Path | None) -> None:
    stop = lifetime.stop_signal()
    admin = f", live page {url_of(ports.host, ports.admin)}/" if ports.admin else ""
    http = url_of(ports.host, ports.http).replace("http", "https" if tls else "http", 1)
    print(f"Ready: OpenAI {http}/v1, gRPC {ports.host}:{ports.grpc}{admin}", flush=True)
    await stop.wait()
    print("Finishing running requests; Ctrl-C again stops at once.", file=sys.stderr)


@app.command()
def up(
    file: Annotated[
        Path | None, Option("--file", "-f", help="One or more InferenceServices. Default: a small model.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the workers on this Ray cluster, or on `local`.")
    ] = None,
    host: Host = "127.0.0.1",
    http_port: HttpPort = HTTP_PORT,
    grpc_port: GrpcPort = GRPC_PORT,
    admin_port: AdminPort = None,
    predictor: PredictorFolder = None,
    state: State = None,
    api_keys: Keys = None,
    tls: TlsFolder = None,
    request_log: LogFile = None,
    log_features: LogFeatures = False,
) -> None:
    """Run a whole service on this machine or on Ray, and autoscale its workers."""
    from rich.console import Console

    from tailcut.router.wiring.router import Files
    from tailcut.router.wiring.serving import Ports
    from tailcut.tools.up import running

    ports = Ports(host, http_port, grpc_port, admin_port)
    files = Files(predictor, state, _checked(api_keys), tls, request_log, log_features)

    async def serve() -> None:
        async with running(file, ports, files, Console(stderr=True), ray) as bound:
            await _until_stopped(bound, tls)

    lifetime.run(serve(), json_logs=not sys.stderr.isatty())


@app.command()
def route(
    worker: Annotated[
        list[str],
        Option(
            metavar="[POOL=]URL",
            help="An OpenAI server, or dns+http://HOST:PORT for every address of a name. Repeat it.",
        ),
    ],
    slots: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            help="The most requests that a worker is given at once. Default: found from its metrics.",
        ),
    ] = None,
    up_to: Annotated[
        list[str] | None,
        Option(metavar="POOL=TOKENS", help="A pool's longest answer. Default: short=64, medium=512."),
    ] = None,
    role: Annotated[
        list[str] | None,
        Option(metavar="POOL=ROLE", help="A pool's part in a hand-off of KV: prefill or decode. Repeat it."),
    ] = None,
    policy: Annotated[str, Option(help=POLICIES)] = "tailcut",
    pd_threshold_tokens: Annotated[
        int | None,
        Option(min=0, help="From how many uncached tokens the -pd policies hand off. Default: 2048."),
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait.")] = 1024,
    max_delay: Annotated[str, Option(help="How far later requests may get ahead of a long one.")] = "10s",
    queue_timeout: Annotated[str, Option(help="Longest wait in the queue.")] = "10m",
    stall_timeout: Annotated[str, Option(help="How long a worker may show no progress.")] = "20s",
    client_timeout: Annotated[str, Option(help="How long in all a client may not read.")] = "60s",
    continue_answers: Annotated[bool, Option(help="Finish a broken stream on another worker.")] = True,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let its pages call from a browser, or *. Repeat it.")
    ] = None,
    flex_max_queue: Annotated[int, Option(min=0, help="Flex requests that may wait.")] = 4096,
    flex_queue_timeout: Annotated[str, Option(help="Longest wait for spare time.")] = "1h",
    flex_max_slowdown_percent: Annotated[
        int, Option(min=0, help="How much flex work may slow other answers.")
    ] = 20,
    learn: Annotated[bool, Option(help="Recalibrate and retrain the predictor on this traffic.")] = True,
    shipped_predictor: Annotated[
        bool, Option(help="Start from the shipped model, and not a blank one.")
    ] = True,
    peer: Annotated[
        list[str] | None, Option(metavar="HOST:PORT", help="Another router of the same workers. Repeat it.")
    ] = None,
    peer_port: Annotated[
        int | None, Option(min=1, max=65535, help="Where those routers reach this one.")
    ] = None,
    host: Host = "127.0.0.1",
    http_port: HttpPort = HTTP_PORT,
    grpc_port: GrpcPort = GRPC_PORT,
    admin_port: AdminPort = None,
    predictor: PredictorFolder = None,
    state: State = None,
    api_keys: Keys = None,
    tls: TlsFolder = None,
    request_log: LogFile = None,
    log_features: LogFeatures = False,
) -> None:
    """Run the router in front of servers that already run."""
    from tailcut.router.wiring.bymodel import ByModel
    from tailcut.router.wiring.router import Files, Router
    from tailcut.router.wiring.serving import Ports, serving
    from tailcut.tools.route import configure, peers_of

    routing = {"policy": policy, "maxQueue": max_queue, "maxDelay": max_delay}
    routing |= {"queueTimeout": queue_timeout, "stallTimeout": stall_timeout, "clientTimeout": client_timeout}
    routing |= {"continueAnswers": continue_answers, "corsOrigins": cors_origin}
    routing["pdThresholdTokens"] = pd_threshold_tokens
    routing["flex"] = {
        "maxQueue": flex_max_queue,
        "queueTimeout": flex_queue_timeout,
        "maxSlowdownPercent": flex_max_slowdown_percent,
    }
    config, resolver = configure(worker, up_to or [], slots, routing, role or [])
    config.uses_shipped_model = shipped_predictor
    config.learn, peers = learn, peers_of(peer or [], peer_port)

    async def serve() -> None:
        files = Files(predictor, state, _checked(api_keys), tls, request_log, log_features)
        router = Router(config.routing, files)
        by_model = ByModel(router, config, files.belongings, peers)
        await by_model.start(await resolver.addresses())
        ports = Ports(host, http_port, grpc_port, admin_port, peer_port)
        async with lifetime.background(resolver.follow(by_model.update)), serving(router, ports) as bound:
            await _until_stopped(bound, tls)

    lifetime.run(serve(), json_logs=not sys.stderr.isatty())


@app.command()
def ask(
    prompt: Annotated[str, Argument(help="The question, or - to read it from standard input.")],
    address: Annotated[str, Option(help="The router's gRPC address.")] = f"127.0.0.1:{GRPC_PORT}",
    model: Annotated[str | None, Option(help="Default: the router's only one.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, max=1 << 24, help="Longest answer.")] = None,
    api_key: ApiKey = None,
    ca: Annotated[Path | None, Option(metavar="FILE", help="Use TLS, and trust this certificate.")] = None,
    as_json: AsJson = False,
) -> None:
    """Stream one answer over gRPC, then show its pool, lengths and timings."""
    from google.protobuf.json_format import MessageToJson

    from tailcut.tools import ask as client
    from tailcut.v1 import inference_pb2 as pb

    text = sys.stdin.buffer.read() if prompt == "-" else prompt.encode(errors="surrogateescape")
    message = pb.Message(role="user", content=text.decode("utf-8-sig", errors="replace"))
    request = pb.GenerateRequest(model=model, messages=[message], max_tokens=max_tokens)
    roots = read_text(ca).encode() if ca else None
    reply = asyncio.run(
        client.ask(address, request, lambda text: as_json or print(text, end="", flush=True), api_key, roots)
    )
    if as_json:
        print(MessageToJson(reply, preserving_proto_field_name=True))
        return
    stages = ", ".join(f"{name} {ms:.1f} ms" for name, ms in client.stages(reply.timings).items())
    lengths = f"predicted {reply.predicted_tokens} tokens, got {reply.usage.completion_tokens}"
    print(flush=True)
    print(f"[pool {reply.pool}; {lengths}; {stages}]", file=sys.stderr)
