"""A model's memory and speed on a GPU, from its config.json. Expected sizes are the published ones."""

import json
import sys

import pytest

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.engine import Engine
from tailcut.core.spec.section import GIB
from tailcut.tools.hardware import configs, gpus, kernels, timing
from tailcut.tools.hardware.layout import Layout
from tailcut.tools.hardware.model import model_of
from tailcut.tools.hardware.specs import Hardware
from tailcut.workers.sim.profile import profile_of

LLAMA = "meta-llama/Llama-3.1-8B"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def layout_of(name, gpu="h100", **engine):
    return Layout.of(model_of(name, configs.load(name)), gpus.named(gpu), Engine.model_validate(engine), 256)


def with_config(**more):
    return model_of("mine", configs.well_known()[LLAMA] | more)


@pytest.mark.parametrize(
    ("name", "billions", "active_billions"),
    [
        (LLAMA, 8.03, 8.03),
        ("Qwen/Qwen3-32B", 32.8, 32.8),
        ("meta-llama/Llama-3.3-70B-Instruct", 70.6, 70.6),
        ("Qwen/Qwen3-235B-A22B", 235, 22),
        ("mistralai/Mixtral-8x7B-v0.1", 46.7, 12.9),
        ("deepseek-ai/DeepSeek-V3", 671, 37),
    ],
)
def test_parameters_are_counted_as_the_makers_count_them(name, billions, active_billions):
    model = model_of(name, configs.load(name))
    idle = model.expert_parameters * (1 - model.expert_share)
    assert model.parameters / 1e9 == pytest.approx(billions, rel=0.01)
    assert (model.parameters - idle) / 1e9 == pytest.approx(active_billions, rel=0.03)


def test_the_kv_of_a_token_follows_the_kind_of_attention():
    assert layout_of(LLAMA).request_bytes(1) == 131_072
    assert layout_of(LLAMA, kvCacheType="fp8").request_bytes(1) == 65_536
    assert layout_of(LLAMA, gpus=4).request_bytes(1) == 32_768
    latent = layout_of("deepseek-ai/DeepSeek-V3", "h200", gpus=8)
    assert latent.request_bytes(1) == 61 * 576 * 2  # every GPU holds all of it


def test_layers_with_a_sliding_window_stop_growing():
    half_windowed = layout_of("openai/gpt-oss-120b")
    early, late = (half_windowed.request_bytes(n + 1) - half_windowed.request_bytes(n) for n in (10, 10_000))
    assert late == early / 2


@pytest.mark.parametrize(
    ("said", "gib"),
    [
        (None, 15.0),
        ({"quant_method": "fp8"}, 8.5),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 5.4),
        ({"config_groups": {"g": {"weights": {"num_bits": 8, "type": "int"}}}}, 8.5),
    ],
)
def test_quantized_weights_take_what_their_checkpoints_do(said, gib):
    layout = Layout.of(
        with_config(quantization_config=said), gpus.named("h100"), Engine.model_validate({}), 1
    )
    assert layout.weight_bytes / GIB == pytest.approx(gib, abs=0.1)


@pytest.mark.parametrize(
    ("name", "gpu", "count", "problem"),
    [
        ("Qwen/Qwen3-235B-A22B", "h100", 2, "no room for KV"),
        ("Qwen/Qwen3-235B-A22B", "h100", 4, "no room for KV"),
        ("Qwen/Qwen3-32B", "l40s", 1, "no room for KV"),
        ("Qwen/Qwen2.5-7B", "h100", 8, "28 heads"),
    ],
)
def test_a_replica_that_could_not_start_says_why(name, gpu, count, problem):
    assert problem in layout_of(name, gpu, gpus=count).problem


def test_the_weights_may_fit_where_the_whole_context_does_not():
    layout = layout_of(LLAMA, "l4")
    assert layout.problem is None
    assert layout.holds(16_000)
    assert not layout.holds(131_072)


@pytest.mark.parametrize("source", ["aiconfigurator", "bandwidth"])
def test_larger_models_and_slower_gpus_take_longer_and_wider_replicas_less(source):
    def step_ms(name, gpu, count):
        return timing.timed(layout_of(name, gpu, gpus=count), 2000, source).timing.step_ms

    assert step_ms("Qwen/Qwen3-32B", "h100", 4) < 0.75 * step_ms("meta-llama/Llama-3.1-70B", "h100", 4)
    assert step_ms(LLAMA, "h100", 2) < 0.8 * step_ms(LLAMA, "h100", 1)
    assert step_ms(LLAMA, "h100", 1) < step_ms(LLAMA, "a100", 1) < step_ms(LLAMA, "l40s", 1)


def test_it_says_where_the_timing_is_from_and_how_to_get_the_better_one(monkeypatch):
    assert timing.timed(layout_of(LLAMA), 2000).source == "aiconfigurator"
    assert timing.timed(layout_of(LLAMA, "l4"), 2000).source == "bandwidth"
    with pytest.raises(InputError, match="no data for"):
        timing.timed(layout_of(LLAMA, "l4"), 2000, "aiconfigurator")
    monkeypatch.setitem(sys.modules, kernels.MODULE, None)
    assert "install tailcut[plan]" in timing.in_words("bandwidth", layout_of(LLAMA))
    with pytest.raises(InputError, match=r"tailcut\[plan\]"):
        timing.timed(layout_of(LLAMA), 2000, "aiconfigurator")


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("L40S", "l40s"),
        ("NVIDIA-A100-SXM4-40GB", "a100-40gb"),
        ("RTX PRO 6000", "rtx-pro-6000"),
        ("l4", "l4"),
        ("a100-40g", "a100-40gb"),
        ("nvidia-tesla-a100", "a100-40gb"),
        ("NVIDIA-A100-80GB-PCIe", "a100-pcie"),
        ("NVIDIA-H100-80GB-HBM3", "h100"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA-GeForce-RTX-4090", "rtx-4090"),
        ("rtxpro6000", "rtx-pro-6000"),
    ],
)
def test_a_gpu_is_known_by_the_names_that_people_and_nodes_give_it(label, name):
    assert gpus.named(label).name == name


@pytest.mark.parametrize("label", ["a100-40", "h100-40gb", "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "h100,a100"])
def test_a_label_that_may_mean_a_smaller_gpu_is_refused(label):
    with pytest.raises(InputError, match="is not known"):
        gpus.named(label)


def test_any_other_gpu_is_described_in_a_file(tmp_path):
    path = tmp_path / "My Card.yaml"
    path.write_bytes(b"\xef\xbb\xbfmemoryGiB: 48\r\n\r\ngigabytesPerSecond: 960\r\nteraflops: 300\r\n")
    assert (gpus.named(str(path)).name, gpus.named(str(path)).memory_gib) == ("my-card", 48)
    path.write_text("memoryGiB: 48")
    with pytest.raises(InputError, match="gigabytesPerSecond"):
        gpus.named(str(path))


def test_a_config_is_read_from_a_folder_as_people_save_it(tmp_path):
    text = json.dumps(configs.well_known()[LLAMA], indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
    assert model_of("mine", configs.load(str(tmp_path))).layers == 32


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"hidden_size": None}, "hidden"),
        ({"block_configs": []}, "layers differ in size"),
        ({"num_experts": 8}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "novel"}}, "'novel', is not known"),
    ],
)
def test_a_config_that_cannot_be_sized_is_refused_and_not_guessed_at(more, named):
    with pytest.raises(InputError, match=named):
        with_config(**more)


def test_a_model_that_is_nowhere_to_be_found_names_the_cure():
    with pytest.raises(InputError, match="--config"):
        configs.load("nobody/Nothing-8B")


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"model": LLAMA, "pod": {"nodeSelector": {"gpu": "NVIDIA-H200"}}}, "8B on one H200"),
        ({"model": "Qwen/Qwen3-32B", "engine": {"gpus": 2, "quantization": "fp8"}}, "32B in FP8 on 2 H100s"),
        ({"model": LLAMA, "engine": {"sim": {"gpu": "l40s"}}}, "on one L40S"),
        ({"model": "a-70b", "engine": {"gpus": 4}}, "a-70b as a 70B model in FP8 on 4 H100s"),
        ({"model": "a-70b", "engine": {"type": "sim"}}, "an 8B model on one H100"),
    ],
)
def test_a_spec_is_simulated_on_its_own_hardware_which_is_named(spec, named):
    hardware = Hardware(2000)
    hardware.apply(parse_spec(spec))
    assert named in hardware.in_words


def test_each_pool_is_timed_at_its_own_width():
    pools = [{"name": "p", "role": "prefill"}, {"name": "d", "role": "decode", "engine": {"gpus": 4}}]
    spec = Hardware(2000, gpus.named("a100")).apply(parse_spec({"model": LLAMA, "pools": pools}))
    narrow, wide = (profile_of(spec.engine_of(pool)) for pool in spec.pools)
    assert (narrow.gpus, wide.gpus) == (1, 4)
    assert wide.step_ms < narrow.step_ms / 2
    assert wide.kv_tokens > 4 * narrow.kv_tokens


@pytest.mark.parametrize(
    "pattern", ["model.layers.*.self_attn", "model.layers.3.self_attn*", "re:.*self_attn.*"]
)
def test_attention_that_a_checkpoint_does_not_quantize_keeps_its_size(pattern):
    def weight_bytes(skipped):
        model = with_config(quantization_config={"quant_method": "fp8", "ignore": [skipped]})
        return Layout.of(model, gpus.named("h100"), Engine.model_validate({}), 256).weight_bytes

    attention_parameters = 32 * 2 * 4096 * (4096 + 1024)
    assert weight_bytes(pattern) - weight_bytes("model.layers.3.self_attn.q_norm") == attention_parameters


def test_a_hybrid_model_keeps_kv_only_in_its_layers_of_attention():
    assert with_config(layers_block_type=["mamba", "attention", "mlp"] * 4).full_layers == 4


@pytest.mark.parametrize(
    ("given", "hub_id"),
    [
        ("qwen3-8b", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3-235B", "Qwen/Qwen3-235B-A22B"),
        ("Llama-3.3-70B-Instruct", "meta-llama/Llama-3.3-70B-Instruct"),
        ("mine/Qwen3-8B", "mine/Qwen3-8B"),
    ],
)
def test_a_short_name_becomes_one_that_an_engine_can_load(given, hub_id):
    assert configs.in_full(given) == hub_id


def test_another_gpu_replaces_the_kv_size_that_came_with_a_specs_timing_and_keeps_one_that_was_given_alone():
    def kv_tokens(**sim):
        spec = parse_spec({"model": LLAMA, "engine": {"sim": sim | {"kvTokens": 900_000}}})
        spec = Hardware(2000, gpus.named("rtx-4090")).apply(spec)
        return profile_of(spec.engine_of(spec.pools[0])).kv_tokens

    assert (
        kv_tokens(timing=timing.timed(layout_of(LLAMA), 2000, "bandwidth").timing.model_dump(by_alias=True))
        < 50_000
    )
    assert kv_tokens() == 900_000


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"pod": {"nodeSelector": {"nvidia.com/gpu.product": "Tesla-T4"}}}, "an H100 stands in"),
        ({"engine": {"contextLength": 200_000}}, "is 131,072 tokens"),
    ],
)
def test_a_spec_that_would_not_run_as_it_is_simulated_gets_a_warning(more, named):
    hardware = Hardware(2000)
    hardware.apply(parse_spec({"model": LLAMA} | more))
    assert named in hardware.warnings[0]


def test_a_replica_that_is_given_fewer_gpus_than_its_flags_need_is_refused():
    spec = parse_spec({"model": LLAMA, "engine": {"gpus": 1, "args": ["--tensor-parallel-size=4"]}})
    with pytest.raises(InputError, match="gives it only 1"):
        Hardware(2000).apply(spec)
