"""Lean LoRA and the layers' kernels in whole models, against plain PyTorch on the CPU."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ds_mps import settings
from ds_mps.errors import DsMpsError
from ds_mps.ops.layers import functions, lora
from tests.support import tiny
from tests.support.huggingface import fresh_accelerate
from tests.support.low_memory import language_model, padded_batch, spy_on

pytestmark = pytest.mark.device

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 8}  # No routing to flip.
FAMILIES = {"llama": {}, "qwen3": {}, "gemma3_text": {}, "olmo2": {}, "qwen3_moe": EXPERTS}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def with_lora(model, targets="all-linear", **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, **options}
    return get_peft_model(model, LoraConfig(target_modules=targets, **options))


def model_of(family, adapted, seed=0):
    model = language_model(family, **SIZES, **FAMILIES[family], initializer_range=0.05)
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return with_lora(model, ATTENTION if "moe" in family else "all-linear") if adapted else model


@contextlib.contextmanager
def fused_parts():
    """Gives a set, which afterwards holds the names of the fused forms that ran."""
    used, owners = set(), dict.fromkeys(["rms_norm", "gated", "rotated"], functions)
    owners |= dict.fromkeys(["adapted", "adapted_frozen"], lora)
    with contextlib.ExitStack() as stack:
        spies = {name: stack.enter_context(spy_on(owner, name)) for name, owner in owners.items()}
        yield used
    used.update(name.removesuffix("_frozen") for name, spy in spies.items() if spy.called)


def gradients(model, device, autocast=False):
    model = copy.deepcopy(model).to(device).train()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = model(**padded_batch(device, rows=4)).loss
    loss.backward()
    return {name: x.grad.cpu().double() for name, x in model.named_parameters() if x.requires_grad}


def error(actual, exact):
    return float(sum((actual[x] - exact[x]).square().sum() for x in exact).sqrt())


@pytest.mark.needs_patches("fused-layers", "lean-lora")
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_gradients_are_plain_pytorchs(family, adapted):
    model = model_of(family, adapted)
    model.activation_checkpointing_enable({"use_reentrant": False})
    with fused_parts() as used:
        actual = gradients(model, "mps")
    assert used >= {"rms_norm", *["gated"] * ("moe" not in family), *["adapted"] * adapted}
    assert "rotated" in used or family == "olmo2"  # OLMo's casts its result, which is another formula.
    for name, expected in gradients(model, "cpu").items():  # Only the order of sums differs.
        assert (actual[name] - expected).abs().max() <= 1e-5 * expected.abs().max(), name


@pytest.mark.parametrize("recipe", ["bf16", "autocast", "lora"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "qwen3_moe"])
def test_bf16_gradients_are_no_further_from_fp64_than_the_eager_paths(family, recipe):
    ours = eager = 0
    # One model's errors are a matter of luck. With adapters, Gemma's are 0.91 of eager's, give or take 0.17.
    for seed in range(32 if (family, recipe) == ("gemma3_text", "lora") else 8):
        model = model_of(family, recipe == "lora", seed)
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        exact = gradients(copy.deepcopy(model).double(), "cpu")
        for weight in model.parameters():
            if recipe == "bf16" or not weight.requires_grad:
                weight.data = weight.data.bfloat16()
        ours += error(gradients(model, "mps", recipe != "bf16"), exact)
        with settings.FUSED_LAYERS.overridden(False):
            eager += error(gradients(model, "mps", recipe != "bf16"), exact)
    assert ours <= eager


def four_bit_layer(dtype):
    import bitsandbytes as bnb

    torch.manual_seed(0)
    model = torch.nn.Sequential(bnb.nn.Linear4bit(64, 32, compute_dtype=dtype, quant_type="nf4")).to("mps")
    model.is_loaded_in_4bit = True
    return with_lora(model, ["0"])


@pytest.mark.needs_patches("lean-lora-4bit")
@pytest.mark.parametrize(
    ("given", "computed"),
    [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)],
)
def test_a_4bit_layer_gives_pefts_results(given, computed):
    model = four_bit_layer(computed)
    x = torch.randn(2, 5, 64).to("mps", given).requires_grad_()

    def run():
        with torch.autocast("mps", torch.bfloat16, enabled=computed == torch.bfloat16):
            result = model(x)
        trained = [x, *(each for each in model.parameters() if each.requires_grad)]
        return [each.cpu() for each in (result, *torch.autograd.grad(result.square().sum(), trained))]

    with fused_parts() as used:
        actual = run()
    assert used == {"adapted"}
    with settings.FUSED_LAYERS.overridden(False):
        for got, wanted in zip(actual, run(), strict=True):
            tolerance = max(1e-5, 2 * torch.finfo(computed).eps)  # Each side rounds a few times.
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=tolerance * float(wanted.detach().abs().max())
            )


def adapted_layer(has_bias=True, **options):
    torch.manual_seed(0)
    return with_lora(torch.nn.Sequential(torch.nn.Linear(8, 12, has_bias)), ["0"], **options).to("mps")


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_a_variant_stays_pefts(options):
    with fused_parts() as used:
        adapted_layer(**options)(torch.ones(3, 8, device="mps"))
    assert not used


@pytest.mark.parametrize("has_bias", [False, True])
def test_checkpointing_does_not_recompute_the_last_base_layer(has_bias):
    model, x = adapted_layer(has_bias), torch.ones(3, 8, device="mps", requires_grad=True)
    widths = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator.overloadpacket.__name__ in ("linear", "addmm", "mm"):
                widths.append(tuple(result.shape))
            return result

    loss = checkpoint(model, x, use_reentrant=False).sum()
    with Products():
        loss.backward()
    assert (3, 4) in widths and (3, 12) not in widths


def test_a_script_may_add_a_layers_result_to_its_input_in_place():
    model = adapted_layer(has_bias=False)
    values = torch.randn(3, 8).to("mps", torch.bfloat16).requires_grad_()

    def block(x):
        x = x * 2
        with torch.autocast("mps", torch.bfloat16):
            x += 8 * model(x)[:, :1]
        return x.square()

    def run():
        # A Mac's own dense layer refuses the edit, unless checkpointing hides it.
        result = checkpoint(block, values, use_reentrant=False)
        trained = [each for each in model.parameters() if each.requires_grad]
        return torch.cat([each.flatten() for each in torch.autograd.grad(result.sum(), trained)]).cpu()

    with fused_parts() as used:
        actual = run()
    with settings.FUSED_LAYERS.overridden(False):
        expected = run()
    assert used == {"adapted"}
    assert (actual - expected).norm() < 4 * torch.finfo(torch.bfloat16).eps * expected.norm()  # roundings


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_script_may_edit_or_detach_a_layers_result(has_bias):
    """Autograd allows neither on a view, and PEFT's result is none."""
    model, values = adapted_layer(has_bias), torch.randn(3, 4, 8, device="mps")

    def run():
        with torch.no_grad():
            result = model(values)
        result += model(2 * values)
        result *= model(values).detach_()
        return torch.autograd.grad(result.sum(), [each for each in model.parameters() if each.requires_grad])

    with fused_parts() as used:
        actual = run()
    with settings.FUSED_LAYERS.overridden(False):
        torch.testing.assert_close(actual, run())
    assert used == {"adapted"}


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_script_may_edit_a_result_whose_product_a_selective_checkpoint_keeps(has_bias):
    model, values = adapted_layer(has_bias), torch.randn(3, 4, 8, device="mps")
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def run():
        result = checkpoint(lambda x: model(x).relu_(), values, use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(result.sum(), [each for each in model.parameters() if each.requires_grad])

    with fused_parts() as used:
        actual = run()
    with settings.FUSED_LAYERS.overridden(False):
        torch.testing.assert_close(actual, run())
    assert used == {"adapted"}


@pytest.mark.parametrize("adapted", [True, False])
def test_enabling_gradients_in_inference_mode_gives_the_plain_loss(adapted):
    """As in a validation step of Lightning's that calls code written for training."""
    model = model_of("llama", adapted=adapted).eval()
    expected = model(**padded_batch("cpu", rows=4)).loss
    model.to("mps")
    with torch.inference_mode(), torch.enable_grad():
        actual = model(**padded_batch("mps", rows=4)).loss
    torch.testing.assert_close(actual.cpu(), expected)


def test_inside_a_block_no_input_is_copied_in_either_pass():
    model = model_of("llama", adapted=True).to("mps").train()
    # A selective checkpoint also refuses passes whose operators differ.
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    assert lora.problem(torch.bfloat16) is None  # Or the spy would count this check's call.
    with spy_on(lora, "adapted_frozen") as calls:
        with torch.autocast("mps", torch.bfloat16):
            loss = model(**padded_batch("mps", rows=4)).loss
        loss.backward()
    origins = [type(call.args[1].grad_fn).__name__ for call in calls.call_args_list]
    assert len(origins) == 2 * 2 * 7 and "CloneBackward0" not in origins  # passes, blocks, layers


def test_an_input_that_a_hook_edits_inside_a_block_is_an_error_under_checkpointing_too():
    model, inputs = model_of("llama", adapted=True).to("mps").train(), []
    model.activation_checkpointing_enable({"use_reentrant": False})
    attention = model.base_model.model.model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(kwargs["hidden_states"]), with_kwargs=True
    )

    @attention.register_forward_hook
    def edit(*_):
        inputs.pop().add_(1)

    loss = model(**padded_batch("mps", rows=4)).loss
    with pytest.raises(DsMpsError, match="changed in place"):
        loss.backward()


def test_estimate_traces_the_fused_layers_and_launches_nothing():
    from torch._subclasses.fake_tensor import FakeTensorMode

    from ds_mps.estimate.trace import stand_ins
    from ds_mps.kernels.shader import Shader

    model, launches = model_of("qwen3", adapted=True).to("mps"), Shader.launches
    with fused_parts() as used, stand_ins.as_on_mps(), FakeTensorMode(allow_non_fake_inputs=True):
        model(torch.zeros(1, 8, dtype=torch.long, device="mps")).logits.sum().backward()
    assert used == {"rms_norm", "gated", "rotated", "adapted"} and Shader.launches == launches


@fresh_accelerate()
def train(folder, strategy):
    from datasets import Dataset
    from transformers import Trainer, TrainingArguments

    with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
        model = model_of("qwen3", adapted=True)
    options = tiny.arguments(folder, strategy, max_steps=2, activation_checkpointing=True, bf16=False)
    if strategy == "trl":
        from trl import SFTConfig, SFTTrainer

        data = Dataset.from_dict({"input_ids": tiny.tokens().tolist()})
        make = functools.partial(SFTTrainer, processing_class=tiny.make_tokenizer())
        trainer = make(model, SFTConfig(**options), train_dataset=data)
    else:
        trainer = Trainer(model, TrainingArguments(**options), train_dataset=tiny.samples())
    with fused_parts() as used:
        trainer.train()
    trainer.model_wrapped.eval()
    with torch.no_grad():
        return used, trainer.model_wrapped(input_ids=tiny.tokens(2).to("mps")).logits.cpu()


@pytest.mark.parametrize(
    "strategy",
    [
        "zero3",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("plain", "trl", "zero2")),
        pytest.param("fsdp2", marks=[pytest.mark.slow, pytest.mark.fsdp2]),
    ],
)
def test_a_trainer_reaches_the_same_model(ranks, tmp_path, strategy):
    used, actual = ranks(2).run(train, tmp_path, strategy)[0]
    unused, expected = ranks(2).run(train, tmp_path, strategy, env={"DS_MPS_FUSED_LAYERS": "0"})[0]
    # ZeRO-3 hooks every module, which leaves the layers that have parts as they are.
    assert used == {"rms_norm", "rotated", *["gated", "adapted"] * (strategy != "zero3")} and not unused
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)  # fp32 and SGD
