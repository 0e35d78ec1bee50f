"""The traffic count, on programs small enough to add up by hand."""

import pytest

from benchmarks import hlo

LOOP = """
%read (stack: f32[12,100], i: s32[]) -> bf16[100] {
  %stack = f32[12,100]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %layer = f32[1,100]{1,0} dynamic-slice(%stack, %i, %i), dynamic_slice_sizes={1,100}
  ROOT %narrow = bf16[100]{0} convert(%layer)
}

%write (stack: bf16[12,100], x: bf16[100], i: s32[]) -> bf16[1200] {
  %stack = bf16[12,100]{1,0} parameter(0)
  %flat = bf16[1200]{0} bitcast(%stack)
  %x = bf16[100]{0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %out = bf16[1200]{0} dynamic-update-slice(%flat, %x, %i)
}

%body (state: (s32[], f32[12,100], bf16[12,100])) -> (s32[], f32[12,100], bf16[12,100]) {
  %i = s32[] get-tuple-element(%state), index=0
  %xs = f32[12,100]{1,0} get-tuple-element(%state), index=1
  %ys = bf16[12,100]{1,0} get-tuple-element(%state), index=2
  %x = bf16[100]{0} fusion(%xs, %i), kind=kLoop, calls=%read
  %start = ((bf16[12,100], bf16[100]), bf16[1200], u32[]) fusion-start(%ys, %x, %i), calls=%write
  %done = bf16[1200]{0} fusion-done(%start)
}

ENTRY %main (state: (s32[], f32[12,100], bf16[12,100])) -> f32[] {
  %loop = (s32[]) while(%state), body=%body, backend_config={"known_trip_count":{"n":"12"}}
}
"""


def test_a_kernel_moves_each_operand_once_and_its_result_but_not_its_scratch_space():
    program = """
ENTRY %main (x: f8e4m3fn[10,10]) -> bf16[10,10] {
  %x = f8e4m3fn[10,10]{1,0} parameter(0)
  %gemm = (bf16[10,10]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="gemm"
  ROOT %y = bf16[10,10]{1,0} get-tuple-element(%gemm), index=0
}"""
    assert hlo.traffic(program) == 100 + 200


def test_a_loop_moves_one_slice_of_each_stack_on_each_trip():
    read = 400 + 4 + 200  # a float32 slice, the index, the bf16 result
    write = 200 + 4 + 200
    assert hlo.traffic(LOOP) == 12 * (read + write)


def test_a_stack_that_is_also_read_whole_counts_whole():
    program = LOOP.replace("convert(%layer)", "add(%layer, %stack)")
    assert hlo.traffic(program) - hlo.traffic(LOOP) == 12 * 11 * 400


@pytest.mark.parametrize(
    "branches",
    ["branch_computations={%small, %large}", "true_computation=%large, false_computation=%small"],
)
def test_a_conditional_counts_as_its_first_branch(branches):
    def branch(name, size):
        return f"""%{name} (x: u8[]) -> u8[{size}] {{
  %x = u8[] parameter(0)
  ROOT %y = u8[{size}]{{0}} copy(%x)
}}
"""

    main = f"""ENTRY %main (x: u8[]) -> u8[] {{
  %x = u8[] parameter(0)
  ROOT %y = u8[] conditional(%x, %x, %x), {branches}
}}"""
    assert hlo.traffic(branch("large", 1000) + branch("small", 10) + main) == 11


def test_a_loop_of_unknown_length_is_refused():
    with pytest.raises(ValueError, match="%loop has no fixed trip count"):
        hlo.traffic(LOOP.replace("known_trip_count", "other"))


def test_a_collective_counts_its_larger_side_on_each_trip():
    ops = """
  %gather = (bf16[100], bf16[800]) all-gather-start(%x), dimensions={0}
  %whole = bf16[800]{0} all-gather-done(%gather)
  %part = bf16[100]{0} reduce-scatter(%whole), dimensions={0}
  %start ="""
    program = LOOP.replace("\n  %start =", ops)
    assert hlo.collective_bytes(program) == {"all-gather": 12 * 1600, "reduce-scatter": 12 * 1600}
