"""The processes that the chart, the operator and `make` start. Hidden: they are no public interface."""

import asyncio
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, Typer

from tailcut.cli.output import usable
from tailcut.core import lifetime
from tailcut.core.errors import require_extra
from tailcut.core.http.listener import any_host
from tailcut.core.ports import WORKER_PORT, url_of
from tailcut.core.spec.nodes import MEETING_PORT, Node
from tailcut.tools.readers.traffic import read_rows

if TYPE_CHECKING:
    from tailcut.workers.engine import Engine

_FOR_GOOD_S = 365 * 86400

app = Typer()


@app.command(hidden=True)
def worker(
    engine: Literal["sim", "torch"],
    model: str,
    host: str = "127.0.0.1",
    port: int = WORKER_PORT,
    max_num_seqs: Annotated[int, Option(min=1)] = 8,
    max_model_len: int | None = None,
    shutdown_timeout: float = 600,
    max_num_batched_tokens: int | None = None,
    long_prefill_token_threshold: int | None = None,
    prefix_caching: bool = True,
    speculative_tokens: int = 0,
    profile: str | None = None,
    timing: str = "null",
    tokens_per_second: float | None = None,
    kv_tokens: int | None = None,
    kv_bytes: int | None = None,
    host_cache: str | None = None,
    host_gigabytes_per_second: float | None = None,
    tensor_parallel_size: int | None = None,
    kv_transfer_config: str | None = None,
    link_gigabytes_per_second: float | None = None,
    startup_seconds: float = 0,
    prompts: Path | None = None,
    batch_window_seconds: float = 0,
    cold_seconds: float = 0,
    pause_seconds: float = 0,
    pause_every_seconds: Annotated[float, Option(min=0.01)] = 10,
    adapter_load_seconds: float = 0,
    nnodes: int = 1,
    node_rank: str = "0",
    master_addr: str = "127.0.0.1",
    master_port: int = MEETING_PORT,
    headless: bool = False,
) -> None:
    """Serve one engine behind the OpenAI API."""
    from tailcut.core.files.spec import parse_spec
    from tailcut.workers.server import serving
    from tailcut.workers.sim import engine as sim
    from tailcut.workers.sim.nodes import follow, leading

    node = Node(nnodes, node_rank, master_addr, master_port)

    def load() -> "Engine":
        if engine == "torch":
            require_extra("torch", "torch", "transformers")
            from tailcut.workers.torch_engine import TorchEngine

            return TorchEngine(model, max_num_seqs, max_model_len)
        from tailcut.workers.sim.connector import Connector
        from tailcut.workers.sim.lengths import Lengths
        from tailcut.workers.sim.link import Link
        from tailcut.workers.sim.profile import profile_of

        rows = usable(*read_rows(prompts, labelled=True)) if prompts else ()
        lengths = Lengths({row.prompt.digest: row.output_tokens for row in rows})
        settings = {
            "batchTokens": max_num_batched_tokens,
            "prefillChunkTokens": long_prefill_token_threshold,
            "prefixCaching": prefix_caching,
            "hostCache": host_cache,
            "speculative": {"tokens": speculative_tokens},
            "tensorParallel": tensor_parallel_size,
            "sim": {
                "profile": profile,
                "timing": json.loads(timing),
                "tokensPerSecond": tokens_per_second,
                "kvTokens": kv_tokens,
                "kvBytes": kv_bytes,
                "hostGigabytesPerSecond": host_gigabytes_per_second,
                "linkGigabytesPerSecond": link_gigabytes_per_second,
            },
        }
        steps = profile_of(parse_spec({"model": "any", "engine": settings | {"type": "sim"}}).engine)
        faults = sim.Faults(
            batch_window_seconds, cold_seconds, pause_seconds, pause_every_seconds, adapter_load_seconds
        )
        connector = Connector(Link(steps)) if kv_transfer_config else None
        return sim.SimEngine(steps, max_num_seqs, lengths, max_model_len, faults, connector)

    async def serve(loaded: "Engine") -> None:
        def hang() -> None:
            assert isinstance(loaded, sim.SimEngine)
            loaded.stand_still(_FOR_GOOD_S)

        async with leading(node, on_loss=hang):
            await asyncio.sleep(startup_seconds)
            async with serving(loaded, model, host, port, shutdown_timeout) as bound:
                stop = lifetime.stop_signal()
                print(f"Ready: {loaded.fingerprint} on port {bound}", flush=True)
                await stop.wait()

    lifetime.run(follow(node) if headless else serve(load()))


@app.command(hidden=True)
def router_pod(
    routing: Annotated[str, Option(envvar="TAILCUT_ROUTING")],
    namespace: Annotated[str, Option(envvar="TAILCUT_NAMESPACE")],
    service: Annotated[str, Option(envvar="TAILCUT_SERVICE")],
    pod_ip: Annotated[str, Option(envvar="TAILCUT_POD_IP")],
    predictor: Path | None = None,
    state: Path | None = None,
    api_keys: list[Path] | None = None,
    tls: Path | None = None,
    request_log: Path | None = None,
    log_features: bool = False,
    endpoint: bool = False,
) -> None:
    """Route for one InferenceService, or for an InferenceEndpoint."""
    from tailcut.core.spec.router import Routing
    from tailcut.router.wiring import inpod
    from tailcut.router.wiring.router import Files

    files = Files(predictor, state, api_keys or (), tls, request_log, log_features)
    pod = inpod.Pod(namespace, service, pod_ip, endpoint)
    lifetime.run(inpod.run(Routing.model_validate_json(routing), files, pod), json_logs=True)


@app.command(hidden=True)
def operator(
    image: Annotated[str, Option()],
    torch_image: Annotated[str, Option()],
    vllm_image: str = "",
    pull_policy: str = "IfNotPresent",
    pull_secret: list[str] | None = None,
    namespace: str = "",
    health_port: int | None = None,
    pod_ip: Annotated[str, Option(envvar="TAILCUT_POD_IP")] = "127.0.0.1",
    assigns_users: bool = False,
    custom_images: bool = True,
    pod_templates: bool = True,
) -> None:
    """Run the operator."""
    from tailcut.core.spec.launch import VLLM_IMAGE
    from tailcut.operator.app import run
    from tailcut.operator.render.installation import Installation

    secrets = tuple(pull_secret or ())
    installation = Installation(
        image,
        torch_image,
        vllm_image or VLLM_IMAGE,
        pull_policy,
        secrets,
        custom_images,
        pod_templates,
        assigns_users,
        any_host=any_host(),
        own_family_host="::" if ":" in pod_ip else "0.0.0.0",
    )
    liveness = f"{url_of(pod_ip, health_port)}/healthz" if health_port else None
    lifetime.run(run(installation, namespace, liveness), json_logs=True)


@app.command(hidden=True)
def demo(part: Literal["race", "model"], seconds: float = 180, plot: Path = Path("demo.png")) -> None:
    """One part of `make demo`."""
    from tailcut.tools.demo.model import real_model
    from tailcut.tools.demo.race import race

    logging.disable(logging.INFO)
    if part == "race":
        require_extra("plot", "matplotlib")
        race(seconds, plot)
    else:
        lifetime.run(real_model())


@app.command(hidden=True)
def generate(root: Path) -> None:
    """Write the CRD and its reference under a checkout."""
    from tailcut.core.spec.crd import generated_files

    for name, text in generated_files().items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@app.command(hidden=True)
def ship_predictor(prompts: Path) -> None:
    """Retrain the shipped predictor, on the rows of the sources that its manifest names."""
    from tailcut.router.predict import folder
    from tailcut.router.predict.train import blank, train
    from tailcut.tools.readers.examples import read_examples

    sources = folder.load(folder.SHIPPED).sources
    names = {source.name for source in sources}
    model = train([row for row in usable(*read_examples(prompts)) if row.source in names])
    model.sources = sources
    folder.write(folder.files_of(model), folder.SHIPPED)
    folder.write(folder.files_of(blank()), folder.BLANK)
