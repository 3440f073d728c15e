"""For each quirk, a case in which its symptom shows once the quirk is switched off, and not otherwise.

    python -m tests.devices.quirks [NAME ...]

A case that no longer shows its symptom marks a workaround that a new OpenVINO may not need.
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import openvino as ov
import openvino_genai as genai

import gguf2ir
from gguf2ir.weights import Quirk
from tests.conformance import zoo
from tests.devices import gpu_ops, gpu_runs
from tests.devices.gpu_plugin import GpuError, on_gpu
from tests.devices.gpu_trial import Trial, regret
from tests.devices.test_vision import IN_F16, answers_on_gpu
from tests.lower.harness import NPU_ON_CPU, Pair, tokens
from tests.support.deep_models import write_deep_model
from tests.support.tiny_architectures import HEAD, WIDTH
from tests.support.tiny_models import write_tiny_model
from tests.support.wide_models import write_two_wide_tables
from tests.vision.pairs import answers, write_pair
from tools.npu_compiler import compile_for_npu

Model = Callable[[Path], Path]  # writes an F32 GGUF there


class SymptomError(Exception):
    pass


@dataclass(frozen=True)
class Case:
    run: Callable[[Path], float | None]  # In an empty folder, it raises, or else gives the cost if that is the symptom.
    times: float = 0  # by how much the cost must rise

    def outcome(self, switched_off=None):
        """The cost, or the fault as text."""
        holds = Quirk.holds_for
        off = mock.patch.object(Quirk, "holds_for", lambda q, *a, **k: q is not switched_off and holds(q, *a, **k))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, off if switched_off else nullcontext():
            try:
                return self.run(Path(folder)) or 0.0
            except (SymptomError, GpuError, RuntimeError) as fault:
                return " ".join(str(fault).split())[-200:]

    def symptom(self, quirk):
        """What goes wrong without the quirk; empty if nothing does. Raises if it is wrong with the quirk too."""
        without = self.outcome(quirk)
        if not isinstance(without, str) and not self.times:
            return ""
        if isinstance(usual := self.outcome(), str):
            raise SymptomError(f"with the workaround too: {usual}")
        if isinstance(without, str):
            return without
        return f"costs {without:.0f}, not {usual:.0f}" if without > self.times * usual else ""


def tiny(kind, **options):
    return partial(write_tiny_model, kind=kind, **options)


def conformance(name, depth=1):
    return lambda path: zoo.build(zoo.deepen(zoo.load_skeletons()[name], depth), path)


def deep(kind, **changes):
    return partial(write_deep_model, kind=kind, **changes)


def require(is_right, fault):
    if not is_right:
        raise SymptomError(fault)


def on_the_gpu(model, requests=gpu_runs.stateful):
    def run(folder):
        trial = Trial.prepare(model(folder / "model.gguf"))
        errors = trial.errors(on_gpu(requests if trial.pages else gpu_runs.stateful, trial.model, trial.rows))
        worst = max(errors, key=errors.get)
        require(errors[worst] <= trial.limit, f"{worst}: an error of {errors[worst]:.1e}")

    return Case(run)


def small_graphs(*names):
    def run(folder):
        wrong = gpu_ops.wrong_on_gpu(folder, names)
        require(not wrong, f"wrong: {', '.join(wrong)}")

    return Case(run)


def transformed_for_xmx(model, paged=False, **options):
    def run(folder):
        converted = gguf2ir.convert(model(folder / "model.gguf"), device="GPU", **options)
        ov.save_model(converted, path := folder / "model.xml", compress_to_fp16=False)
        unsupported = on_gpu(gpu_runs.unsupported, path, paged, matrix_engine=True)
        require(not unsupported, f"unsupported: {unsupported}")

    return Case(run)


def exported(folder, model, device="NPU", profile="cpu"):
    source = model(folder / "model.gguf")
    options = {"device": device, "profile": profile, "quality": "fast", "verify": False}
    return Pair(source, gguf2ir.export(source, folder / "out", **options).output, None, [])


def in_a_pipeline(model, backend="npu", device="NPU", profile="cpu", **properties):
    """With a profile that rounds, it only has to run."""

    def run(folder):
        pair = exported(folder, model, device, profile)
        worst = pair.regrets(pair.pipeline(backend, **properties), tokens(17), tokens(34), tokens(47)).max()
        require(profile != "cpu" or worst < 0.05, f"a token lies {worst:.2f} deviations below llama.cpp's")

    return Case(run)


def compiled(model, platform="4000", prompt=1024, cost=lambda result: 0, times=0, timeout=900):
    def run(folder):
        result = compile_for_npu(exported(folder, model, profile="npu").folder, platform, prompt, timeout=timeout)
        require(not result.error, result.error)
        return cost(result)

    return Case(run, times)


compiled_slowly = partial(compiled, cost=lambda result: result.seconds, times=2, timeout=180)
estimated = partial(compiled, cost=lambda result: result.whole(result.prefill))


def with_images(name, answer, device):
    def run(folder):
        pair = write_pair(folder, name)
        output = pair.export(device=device, profile="cpu", verify=False).output
        try:
            pair.assert_as_libmtmd(*answer(output, pair), tolerance=IN_F16)
        except AssertionError as error:
            raise SymptomError("not libmtmd's answer") from error

    return Case(run)


def _answers_in_npu_pipeline(folder, pair):
    properties = {"NPU": NPU_ON_CPU | {"MAX_PROMPT_LEN": 192}, "AUTO": {"EXECUTION_MODE_HINT": "ACCURACY"}}
    return answers(genai.VLMPipeline(folder, "NPU", DEVICE_PROPERTIES=properties), pair, "Only some text")


def _float_zero_points(folder):
    pair = exported(folder, tiny("qwen3moe", file_type="Q4_1"), "GPU")
    [answer] = on_gpu(gpu_runs.greedy_tokens, pair.folder, [prompt := tokens(20)], 4)
    require(regret(pair, prompt, answer) < 0.1, "not llama.cpp's tokens")


_IN_CHUNKS = {"NPUW_LLM_PREFILL_CHUNK_SIZE": 16}
_UNCUT = {"NPUW_ONLINE_PIPELINE": "NONE"}
_ODD_KEYS = {
    "settings": {"attention.key_length": 40, "attention.value_length": 40, "rope.dimension_count": 40},
    "tensors": {
        f"blk.{layer}.attn_{name}.weight": shape
        for layer in range(2)
        for name, shape in (("q", (160, WIDTH)), ("k", (80, WIDTH)), ("v", (80, WIDTH)), ("output", (WIDTH, 160)))
    },
}
_NARROW_HIDDEN_LAYERS = {
    "settings": {"feed_forward_length": 160},
    "tensors": {
        f"blk.{layer}.ffn_{name}.weight": shape
        for layer in range(2)
        for name, shape in (("gate", (160, WIDTH)), ("up", (160, WIDTH)), ("down", (WIDTH, 160)))
    },
}
_QWEN35_ROPE = {"rope.dimension_count": HEAD, "rope.dimension_sections": [11, 11, 10, 0]}

CASES = {
    Quirk.GPU_MISREADS_BROADCAST_CACHE: on_the_gpu(tiny("gpt-oss")),
    Quirk.GPU_FORGETS_ONE_ROW_PRODUCT: small_graphs("a gate from a product with one row"),
    Quirk.GPU_MISCOMPUTES_HIGH_RANKS: small_graphs("a product with a constant", "a product of rank 4"),
    Quirk.GPU_FUSES_ANY_NORM_WEIGHT: small_graphs("a weight for each group"),
    Quirk.GPU_LOOP_KEEPS_OLD_STATE: on_the_gpu(tiny("granitehybrid")),
    Quirk.GPU_NEEDS_ONE_EXPERT_LAYOUT: transformed_for_xmx(tiny("qwen3moe", file_type="Q4_K_M"), paged=True),
    Quirk.GPU_PAGES_NO_IMAGES: with_images("gemma4", partial(on_gpu, answers_on_gpu), "GPU"),
    Quirk.GPU_PAGES_KEYS_BY_16: on_the_gpu(tiny("llama", **_ODD_KEYS), gpu_runs.paged),
    Quirk.GPU_SUMS_WIDE_KEYS_IN_F16: on_the_gpu(conformance("kimi-k3-moe")),
    Quirk.GPU_SUMS_PRODUCTS_IN_F16: on_the_gpu(conformance("kimi-k3-moe")),
    Quirk.GPU_FAILS_ON_SIZE_FROM_STATE: transformed_for_xmx(tiny("lfm2"), paged_attention=True),
    Quirk.GPU_FAILS_ON_STATEFUL_SINKS: transformed_for_xmx(tiny("gpt-oss")),
    Quirk.CPU_KEEPS_LONE_CACHE: in_a_pipeline(conformance("kimi-k3-moe"), "sdpa", "GPU"),
    Quirk.NO_FLOAT_ZERO_POINTS: Case(_float_zero_points),
    Quirk.NO_GROUPED_PRODUCT: on_the_gpu(conformance("kimi-k3-moe")),
    Quirk.NPU_UNPACKS_INT4_BY_64: in_a_pipeline(tiny("llama", **_NARROW_HIDDEN_LAYERS), profile="npu"),
    Quirk.NPU_UNPACKS_FEW_STACKS: in_a_pipeline(tiny("qwen3moe", repeat=3), profile="npu"),
    Quirk.NPU_UNPACKS_NO_CHOSEN_EXPERTS: in_a_pipeline(tiny("qwen3moe", repeat=3), profile="npu"),
    Quirk.NPU_KNOWS_FEW_ROUTERS: compiled(deep("gpt-oss"), cost=lambda result: result.whole(result.step), times=1.5),
    Quirk.NPU_CONFUSES_BORROWERS: in_a_pipeline(deep("gemma4", heads=8), profile="npu", **_IN_CHUNKS),
    Quirk.NPU_REWRITES_EACH_READER: in_a_pipeline(conformance("hrm_text-dense"), profile="npu", **_UNCUT),
    Quirk.NPU_MISTAKES_ATTENTION: in_a_pipeline(tiny("gemma3", repeat=5), **_IN_CHUNKS),
    Quirk.NPU_CONFUSES_SHARED_CACHES: in_a_pipeline(tiny("gemma4"), device="CPU"),
    Quirk.NPU_HOSTS_ONE_TABLE: in_a_pipeline(write_two_wide_tables, profile="npu"),
    Quirk.NPU_IGNORES_CONNECTIONS: in_a_pipeline(conformance("hy_v4-moe"), profile="npu"),
    Quirk.NPU_MERGES_EQUAL_TRANSPOSES: in_a_pipeline(conformance("glm5-next-moe")),
    Quirk.NPU_CUTS_SHALLOW_MODELS: in_a_pipeline(tiny("bloom")),
    Quirk.NPU_CUTS_WIDE_HEAD_NORM: compiled(deep("gemma4", heads=8)),
    Quirk.NPU_PADS_LAST_CHUNK: in_a_pipeline(tiny("lfm2", repeat=3), **_IN_CHUNKS),
    Quirk.NPU_PADS_WITH_ZEROS: with_images("qwen2-vl", _answers_in_npu_pipeline, "NPU"),
    Quirk.NPU_MOVES_MASK_ADDITION: compiled(tiny("gemma3")),
    Quirk.NPU_TAKES_ROW_FOR_PADDING: compiled(deep("gemma3n")),
    Quirk.NPU_DELTA_NET_FITS_FEW_TOKENS: compiled(tiny("qwen35", settings=_QWEN35_ROPE), "3720"),
    Quirk.NPU_COMPARES_SLOWLY: estimated(tiny("llama"), times=1.5),
    Quirk.NPU_SCALES_QUERIES_APART: estimated(tiny("llama"), times=1.005),
    Quirk.NPU_UNROLLS_LOOPS: compiled_slowly(tiny("granitehybrid"), prompt=256),
    Quirk.NPU_UNROLLS_STACKS: compiled_slowly(conformance("zaya1-moe")),
    Quirk.NPU_UNROLLS_TILES: compiled_slowly(conformance("k2-horizon-moe")),
    Quirk.NPU_SEARCHES_EXPERT_AXES: compiled_slowly(tiny("qwen3moe")),
}
WITHOUT_A_CASE = {
    Quirk.ONE_KIND_OF_CLAMPED_SWISH,  # Only the kernels of a matrix engine, or of the NPU, would show it.
    Quirk.CPU_MLP_NEEDS_TWO_CORES,  # It would end this process. tests/lower/test_runtime_graph.py looks for the fusion.
    Quirk.NPU_JOINS_UNLIKE_LAYERS,  # It takes real widths. tests/lower/test_npu.py looks at the cut.
}
# Their cases have not shown the symptom, and run only if they are named.
UNCONFIRMED = {
    Quirk.GPU_PAGES_NO_IMAGES,
    Quirk.NO_FLOAT_ZERO_POINTS,
    Quirk.NPU_CUTS_WIDE_HEAD_NORM,
    Quirk.NPU_MOVES_MASK_ADDITION,
    Quirk.NPU_DELTA_NET_FITS_FEW_TOKENS,
    Quirk.NPU_SCALES_QUERIES_APART,
    Quirk.NPU_UNROLLS_TILES,
    Quirk.NPU_SEARCHES_EXPERT_AXES,
}


def main(names):
    missing = 0
    for quirk in [Quirk[name] for name in names] or [quirk for quirk in CASES if quirk not in UNCONFIRMED]:
        try:
            symptom = CASES[quirk].symptom(quirk)
        except SymptomError as fault:
            symptom = ""
            print(f"{quirk.name}: {fault}")
        print(f"{quirk.name}: {symptom or 'NOT SHOWN'}", flush=True)
        missing += not symptom
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
