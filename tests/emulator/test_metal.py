"""`torch.mps.compile_shader`. The tests without the emulator mark state a Mac's rules, and run there too."""

import struct

import pytest
import torch

pytestmark = pytest.mark.device

SOURCE = """
#include <metal_stdlib>
using namespace metal;
// kernel void commented_out(device float* out) {}
kernel void put_float(device float* out, constant float& value, uint i [[thread_position_in_grid]]) {
  out[i] = value;
}
kernel void put_long(device long* out, constant long& value, uint i [[thread_position_in_grid]]) {
  out[i] = value;
}
kernel void put_shorts(constant short* values [[buffer(1)]], device float* out [[buffer(0)]],
                       uint i [[thread_position_in_grid]]) {
  out[i] = values[i];
}
kernel void place(device int* out, uint2 at [[thread_position_in_grid]], uint2 grid [[threads_per_grid]],
                  uint2 group [[threadgroup_position_in_grid]]) {
  out[at.y * grid.x + at.x] = 100 * group.x + 10 * at.y + at.x;
}
kernel void narrow(device const float* in, device half* h, device bfloat* b, device float* back,
                   uint i [[thread_position_in_grid]]) {
  h[i] = half(in[i]);
  b[i] = bfloat(in[i]);
  back[i] = h[i];
}
"""


@pytest.fixture(scope="module")
def library():
    return torch.mps.compile_shader(SOURCE)


def zeros(length, dtype=torch.float32):
    return torch.zeros(length, dtype=dtype, device="mps")


def test_a_tensor_binds_at_its_offset_and_its_strides_are_ignored(library):
    out = zeros(6)
    library.put_float(out[1::2], 2.5)
    assert out.tolist() == [0, 2.5, 2.5, 2.5, 0, 0]


def test_scalars_bind_as_raw_bytes(library):
    out, longs = zeros(1), zeros(1, torch.int64)
    library.put_float(out, 0x40400000)
    library.put_long(longs, -(2**40))
    assert (out.item(), longs.item()) == (struct.unpack(">f", b"\x40\x40\0\0")[0], -(2**40))


def test_lists_casts_and_buffer_numbers(library):
    out = zeros(3)
    library.put_shorts(out, [7, -8], threads=2, arg_casts={1: "int16"})
    assert out.tolist() == [7, -8, 0]


def test_threads_count_threads_and_the_last_group_may_be_partial(library):
    out = zeros(6, torch.int32)
    library.place(out, threads=(3, 2), group_size=(2, 1))
    assert out.tolist() == [0, 1, 102, 10, 11, 112]


def test_only_0_dimensional_cpu_tensors_bind(library):
    out = zeros(1)
    library.put_float(out, torch.tensor(4.0))
    assert out.item() == 4
    with pytest.raises(RuntimeError):
        library.put_float(out, torch.ones(1))


def test_an_unknown_kernel_is_a_runtime_error(library):
    with pytest.raises(RuntimeError, match="commented_out"):
        hasattr(library, "commented_out")


@pytest.mark.parametrize(
    "body",
    ["double x = 1;", "out[0] = sqrt(2.0f);", "bfloat x = 1.5f;", "out[0] = 1", "/* caf\xe9 */"],
    ids=["double", "no include", "implicit bfloat", "syntax", "not ascii"],
)
@pytest.mark.emulator
def test_what_metal_refuses_is_a_syntax_error(body):
    with pytest.raises(SyntaxError):
        torch.mps.compile_shader(f"kernel void k(device float* out) {{ {body} }}")


@pytest.mark.parametrize(
    "rest",
    [") { float4 vector; }", ", uint lane [[thread_index_in_simdgroup]]) {}", ", float* p) {}"],
)
@pytest.mark.emulator
def test_what_cannot_be_run_faithfully_is_refused(rest):
    with pytest.raises(SyntaxError):
        torch.mps.compile_shader("kernel void k(device float* out" + rest)


@pytest.mark.emulator
def test_16_bit_conversions_match_torch_at_every_value_and_tie(library):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    ties = torch.cat(
        [(halves[1:] + halves[:-1]) / 2, (torch.arange(2**15).int() << 16 | 2**15).view(torch.float32)]
    )
    values = torch.cat(
        [halves, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([65520.0])]
    )
    outputs = [zeros(len(values), dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)]
    library.narrow(values.to("mps"), *outputs)
    expected = [values.half(), values.bfloat16(), values.half().float()]
    torch.testing.assert_close([out.cpu() for out in outputs], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.emulator
def test_launches_are_counted_and_careless_ones_refused(library):
    from ds_mps.emulator import controls

    out = zeros(4)
    before = controls.counters()["launches"]
    library.put_float(out, 1.0)
    assert controls.counters()["launches"] == before + 1
    for arguments, options in [
        ((out,), {}),
        ((out, 1.0), {"threads": 0}),
        ((out, 1.0), {"threads": 2**32}),
        ((out, 1.0), {"group_size": 2048}),
        ((out, 1.0), {"group_size": (1, 1)}),
    ]:
        with pytest.raises(RuntimeError):
            library.put_float(*arguments, **options)


GROUP_SUMS = """
#include <metal_stdlib>
using namespace metal;
kernel void group_sums(
    device float* values, uint i [[thread_position_in_grid]], uint lane [[thread_position_in_threadgroup]]) {
  threadgroup float sums[2];
  sums[lane / 32] = simd_sum(values[i]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  values[i] = sums[0] + sums[1] + simd_max(values[i]);
}
"""


def group_sums(source):
    values = torch.arange(192.0).to("mps")
    torch.mps.compile_shader(source).group_sums(values, group_size=64)
    return values.cpu().view(3, 2, 32)


def expected_group_sums():
    values = torch.arange(192.0).view(3, 2, 32)
    return (values.sum((1, 2), keepdim=True) + values.amax(2, keepdim=True)).expand(3, 2, 32)


@pytest.mark.parametrize("declared", ["float sums[2]", "volatile float sums[2]", "float other, sums[2]"])
def test_a_threadgroup_shares_memory_and_a_simd_group_reduces(declared):
    assert torch.equal(group_sums(GROUP_SUMS.replace("float sums[2]", declared)), expected_group_sums())


@pytest.mark.emulator
def test_a_reduction_of_integers_is_refused_and_not_rounded():
    with pytest.raises(SyntaxError, match="deleted"):
        group_sums(GROUP_SUMS.replace("simd_max(values[i])", "simd_max(i)"))


@pytest.mark.emulator
def test_a_missing_barrier_gives_wrong_sums():
    source = GROUP_SUMS.replace("threadgroup_barrier(mem_flags::mem_threadgroup);", "")
    assert not torch.equal(group_sums(source), expected_group_sums())


@pytest.mark.parametrize("condition", ["lane < 32", "lane % 2"])
@pytest.mark.emulator
def test_a_barrier_that_only_some_threads_reach_is_refused(condition):
    with pytest.raises(RuntimeError, match="all must reach"):
        group_sums(GROUP_SUMS.replace("threadgroup_barrier", f"if ({condition}) threadgroup_barrier"))
    assert torch.equal(group_sums(GROUP_SUMS), expected_group_sums())
