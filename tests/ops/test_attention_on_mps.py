"""What an unchanged call of `scaled_dot_product_attention` gets on mps."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from ds_mps import settings
from ds_mps.device.transfer import events
from ds_mps.device.transfer.host_view import zero_copy_works
from ds_mps.ops.attention import dispatch, fused, on_mps, tiled, tiles
from tests.support.low_memory import peak_bytes, small_limits, spy_on

pytestmark = pytest.mark.device

CLOSE = {"rtol": 1e-5, "atol": 1e-5}  # fp32: only the order of sums differs.


@pytest.fixture
def passes():
    """Lowers the limits, and counts the tiled passes apart from those of the first-use check."""
    for use_fused in (False, True):
        on_mps.problem(torch.float32, use_fused)
    with small_limits(), spy_on(tiles, "forward") as forward, spy_on(tiles, "backward") as backward:
        yield lambda: (forward.call_count, backward.call_count)


@pytest.fixture
def unchecked():
    on_mps.problem.cache_clear()
    with small_limits():
        yield
    on_mps.problem.cache_clear()


@pytest.fixture
def torch_2_16(monkeypatch):
    monkeypatch.setattr("ds_mps.emulator.attention.RELEASE", (2, 16))
    monkeypatch.setattr(fused, "_FUSED_WITH_GRADIENTS", True)


def inputs(device, length=40, size=8, heads=4, dtype=torch.float32):
    torch.manual_seed(0)
    tensors = [torch.randn(1, count, length, size).to(dtype) for count in (heads, 2, 2)]
    return [x.to(device).requires_grad_() for x in tensors]


def packing_mask(length, device):
    sequence = torch.arange(length) * 3 // length
    return (sequence[:, None] == sequence).tril().to(device)


def causal(*inputs, **options):
    return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True, **options)


def packed(query, key, value):
    mask = packing_mask(query.shape[2], query.device)
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def results(attend, tensors):
    output = attend(*tensors)
    output.float().square().sum().backward()
    return [x.detach().cpu() for x in (output, *(x.grad for x in tensors))]


@pytest.mark.needs_patches("tiled-attention")
def test_a_large_call_holds_less_than_its_scores_and_torchs_does_not():
    tensors, mask = inputs("mps", length=2048, heads=8), packing_mask(2048, "mps")

    def both_passes():
        F.scaled_dot_product_attention(*tensors, mask, enable_gqa=True).sum().backward()

    assert peak_bytes(both_passes) < 128 * 2**20
    with settings.LOW_MEMORY.overridden(False):
        assert peak_bytes(both_passes) > 2 * 128 * 2**20


def test_each_layer_keeps_an_eighth_of_a_boolean_mask(passes):
    (query, key, value), mask = inputs("mps", length=512, size=1, heads=2), packing_mask(512, "mps")
    before = torch.accelerator.memory_allocated()
    output = F.scaled_dot_product_attention(query, key, value, mask)
    assert torch.accelerator.memory_allocated() - before <= mask.nbytes / 8 + 5 * output.nbytes


def test_forward_mode_derivatives_are_torchs(passes):
    def tangent(query, key, value):
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            output = causal(forward_ad.make_dual(query, torch.ones_like(query)), key, value)
            return forward_ad.unpack_dual(output).tangent.detach().cpu()

    torch.testing.assert_close(tangent(*inputs("mps")), tangent(*inputs("cpu")), **CLOSE)


def test_small_calls_and_other_devices_go_to_torch():
    with spy_on(tiles, "forward") as forward:
        causal(*inputs("mps"))
        with small_limits():
            causal(*inputs("cpu"))
    assert not forward.called


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: FlopCounterMode(display=False)])
def test_a_small_call_reaches_torch_under_a_dispatch_mode(mode):
    with mode():
        query = torch.ones(1, 2, 5, 4, device="mps")
        assert causal(query, query, query).shape == query.shape


def learned_bias(query, key, value, dropout_p=0.0):
    """Made inside the layer, as T5's is: in a reentrant checkpoint's first pass it needs no gradient."""
    bias = key[0, 0] @ key[0, 1].T / 8
    return F.scaled_dot_product_attention(query, key, value, bias, dropout_p, enable_gqa=True)


def three_dimensions(query, key, value):
    return F.scaled_dot_product_attention(query[0, :2], key[0], value[0])


def test_a_call_that_is_not_covered_goes_to_torch(passes):
    torch.testing.assert_close(
        results(three_dimensions, inputs("mps")), results(three_dimensions, inputs("cpu")), **CLOSE
    )
    assert passes() == (0, 0)


def test_torchs_own_features_still_work(passes):
    def lower_right(query, key, value):
        return F.scaled_dot_product_attention(query[:, :2, 5:], key, value, causal_lower_right(35, 40))

    def functional(*tensors):
        return torch.func.grad(lambda *x: causal(*x).square().sum())(*tensors).detach().cpu()

    torch.testing.assert_close(
        results(lower_right, inputs("mps")), results(lower_right, inputs("cpu")), **CLOSE
    )
    torch.testing.assert_close(functional(*inputs("mps")), functional(*inputs("cpu")), **CLOSE)
    with pytest.raises(RuntimeError, match="must match"):
        F.scaled_dot_product_attention(*inputs("mps"))  # Four heads and two, without enable_gqa.


def test_inference_mode_is_tiled_too(passes):
    with torch.inference_mode(), spy_on(fused, "forward") as in_rows:
        torch.testing.assert_close(packed(*inputs("mps")).cpu(), packed(*inputs("cpu")), **CLOSE)
    # Only from torch 2.16 does the fused kernel serve this head size.
    assert (passes(), in_rows.call_count) == (((0, 0), 1) if fused._FUSED_WITH_GRADIENTS else ((1, 0), 0))


def test_autocast_gives_what_torch_gives(passes):
    with torch.autocast("mps", torch.bfloat16):
        actual = results(causal, inputs("mps"))
        with settings.LOW_MEMORY.overridden(False):
            expected = results(causal, inputs("mps"))
    assert actual[0].dtype == torch.bfloat16 and passes()[1] >= 1
    for got, wanted in zip(actual, expected, strict=True):  # Each rounds the same fp32 result, or nearly.
        torch.testing.assert_close(got, wanted, rtol=0, atol=2**-7 * float(wanted.abs().max()))


@pytest.mark.parametrize("attend", [causal, learned_bias])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_even_round_the_first_use_check(attend, reentrant, unchecked):
    def dropped(*tensors):
        return attend(*tensors, dropout_p=0.5)

    actual = results(lambda *x: checkpoint(dropped, *x, use_reentrant=reentrant), inputs("mps"))
    assert on_mps.problem.cache_info().misses == 1 and on_mps.problem(torch.float32, False) is None
    torch.testing.assert_close(actual, results(dropped, inputs("mps")), **CLOSE)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_selective_checkpointing_that_saves_products_saves_no_tile(dropout_p, passes):
    def attend(*tensors):
        return learned_bias(*tensors, dropout_p).sin()

    def selective(*tensors):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])

        return checkpoint(attend, *tensors, use_reentrant=False, context_fn=contexts)

    torch.testing.assert_close(results(selective, inputs("mps")), results(attend, inputs("mps")), **CLOSE)
    assert passes()[1] == 2
    tensors = inputs("mps", length=128, heads=16)
    assert peak_bytes(lambda: selective(*tensors)) < 16 * 128**2 * 4


@pytest.mark.emulator
@pytest.mark.parametrize("size", [8, 32], ids=["tiles", "fused"])
def test_a_mask_may_have_more_elements_than_a_mac_takes_views_of(size, passes):
    from ds_mps.emulator.controls import element_limit

    tensors, mask = inputs("mps", length=128, size=size, heads=2), packing_mask(128, "mps")
    with torch.no_grad():
        limit = mask.numel() * 3 // 4
        with element_limit(limit), mock.patch("ds_mps.device.element_limit.MAX_ELEMENTS", limit):
            actual = F.scaled_dot_product_attention(*tensors, mask)
        torch.testing.assert_close(actual.cpu(), packed(*(x.cpu() for x in tensors)), **CLOSE)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_compile_keeps_the_tiles_out_of_its_graph(dropout_p, unchecked, warnings_given):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph)

    def several(*tensors):
        return sum(attend(*tensors, dropout_p=dropout_p) for attend in (causal, causal, learned_bias))

    torch.compiler.reset()
    compiled = torch.compile(several, backend=aot_autograd(fw_compiler=record), fullgraph=True, dynamic=True)
    for length in (40, 50):
        actual = results(compiled, inputs("mps", length))
        torch.testing.assert_close(actual, results(several, inputs("mps", length)), **CLOSE)
    assert len(graphs) == 2 and not warnings_given()
    for graph in graphs:
        assert any("ds_mps.tiled_attention" in name for name in graph) and "aten.bmm.default" not in graph


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("use_fused", [False, True])
def test_the_first_use_check_passes(dtype, use_fused):
    assert on_mps.problem(dtype, use_fused) is None


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("backward", lambda grads: [x if x is None else -x for x in grads]),
        ("_dropout_factors", lambda x: x / 2),
    ],
)
def test_after_a_failed_check_torchs_attention_is_used(name, spoil, unchecked, monkeypatch, warnings_given):
    right = getattr(tiles, name)
    monkeypatch.setattr(tiles, name, lambda *args: spoil(right(*args)))
    torch.testing.assert_close(results(causal, inputs("mps")), results(causal, inputs("cpu")), **CLOSE)
    assert len(warnings_given()) == 1 and "Tiled attention failed its check" in warnings_given()[0]


@pytest.mark.emulator
@pytest.mark.parametrize("attend", [causal, packed, learned_bias])
def test_torch_2_16_keeps_its_fused_forward(attend, torch_2_16, passes):
    torch.testing.assert_close(results(attend, inputs("mps")), results(attend, inputs("cpu")), **CLOSE)
    assert passes() == (0, 1)


@pytest.mark.emulator
def test_a_wrong_fused_forward_gives_way_to_tiles(torch_2_16, unchecked, monkeypatch, warnings_given):
    monkeypatch.setattr(fused, "forward", lambda *args: tiles.forward(*args) * 2)
    torch.testing.assert_close(results(packed, inputs("mps")), results(packed, inputs("cpu")), **CLOSE)
    assert len(warnings_given()) == 1 and "fused attention failed its check" in warnings_given()[0]


def test_inference_keeps_torchs_fused_kernel_and_never_casts_a_whole_mask(passes):
    tensors, mask = inputs("mps", length=512, size=32, heads=2), packing_mask(512, "mps")
    with torch.no_grad():
        assert not tiled.gains(dispatch.AttentionCall(*tensors, is_causal=True))
        assert peak_bytes(lambda: F.scaled_dot_product_attention(*tensors, mask)) < mask.nbytes
        torch.testing.assert_close(packed(*tensors).cpu(), packed(*(x.cpu() for x in tensors)), **CLOSE)
    assert passes() == (0, 0)


@pytest.mark.emulator
def test_a_mask_is_read_once_for_all_layers(passes):
    from ds_mps.emulator.controls import counters

    tensors, mask = inputs("mps"), packing_mask(40, "mps")
    assert zero_copy_works() and events.event_problem() is None  # Their first use reads the device too.
    before, hidden = counters(), tensors[0]
    for _ in range(3):
        hidden = checkpoint(
            F.scaled_dot_product_attention, hidden, *tensors[1:], mask, enable_gqa=True, use_reentrant=False
        )
    (hidden + causal(*tensors, dropout_p=0.1)).sum().backward()
    assert counters()["bytes_to_host"] - before["bytes_to_host"] == mask.numel() // 8
    assert counters()["synchronizations"] == before["synchronizations"]


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_is_opened_unseen_by_torch_is_learned_again(additive, passes):
    def two_layers(query, key, value):
        mask = packing_mask(40, query.device)
        mask = torch.where(mask, 0.0, torch.finfo().min) if additive else mask
        hidden = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        first = hidden.detach() if additive else hidden  # torch may keep an additive mask itself.
        mask.data[30:, :10] = 0.0 if additive else True
        return F.scaled_dot_product_attention(first + query, key, value, mask, enable_gqa=True)

    torch.testing.assert_close(
        results(two_layers, inputs("mps")), results(two_layers, inputs("cpu")), **CLOSE
    )


def test_the_check_sees_a_fused_kernel_that_fails_on_padding_only_with_many_queries(monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention

    def faulty(query, key, value, bias=None, **options):
        output = attend(query, key, value, bias, **options)
        if bias is None or query.shape[2] <= 8:
            return output
        return output.masked_fill(bias.isneginf().all(-1, keepdim=True), torch.nan)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)
    assert "off by nan" in on_mps.problem.__wrapped__(torch.float32, True)
