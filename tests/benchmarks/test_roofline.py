import pytest

from benchmarks import roofline

PROGRAM = """%gemm (a: bf16[8192,K], b: bf16[K,8192]) -> bf16[8192,8192] {
  %a = bf16[8192,K]{1,0} parameter(0)
  %b = bf16[K,8192]{1,0} parameter(1)
  ROOT %c = bf16[8192,8192]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
ENTRY %main (x: bf16[8192,K], w: bf16[K,8192]) -> bf16[8192,8192] {
  %x = bf16[8192,K]{1,0} parameter(0)
  %w = bf16[K,8192]{1,0} parameter(1)
  ROOT %y = bf16[8192,8192]{1,0} fusion(%x, %w), kind=kCustom, calls=%gemm
}"""


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    deep, thin = (roofline.milliseconds(PROGRAM.replace("K", k)) for k in ("8192", "8"))
    assert deep == pytest.approx(0.002 + 2 * 8192**3 / 700e9)
    assert thin == pytest.approx(0.002 + 2 * 8192 * (8192 + 16) / 3e9)
