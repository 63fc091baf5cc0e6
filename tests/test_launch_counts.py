"""The parser behind `benchmarks.launches`."""

from benchmarks.hlo import LaunchCount, count_launches

PROGRAM = """HloModule example

%add (a: f32[]) -> f32[] {
  ROOT %a = f32[] parameter(0)
}

%one (a: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  ROOT %b = f32[] fusion(%a), kind=kLoop, calls=%add
}

%two (a: f32[]) -> f32[] {
  %b = (f32[], s8[0]) custom-call(%a), custom_call_target="gemm"
  ROOT %c = f32[] copy(%b)
}

%outer (a: f32[]) -> f32[] {
  %b = f32[] conditional(%i, %a, %a), branch_computations={%one, %two}
  ROOT %c = (s32[], f32[]) while(%b), condition=%one, body=%two
}

ENTRY %main (a: f32[]) -> f32[] {
  %b = f32[] call(%a), to_apply=%one
  ROOT %c = f32[] while(%b), condition=%one, body=%outer, config={"known_trip_count":{"n":"10"}}
}
"""


def test_loops_multiply_launches_and_a_conditional_counts_its_largest_branch():
    assert count_launches(PROGRAM) == LaunchCount(1 + 10 * (2 + 3), dynamic_loops=(3,))
