"""Triton's IR, from its text to records."""

import math

import pytest
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton.layouts import Layout, Lowered, may_wait, waits
from structeq.frontends.triton.parsing import parse
from structeq.frontends.triton.ttir import Jump, Place, Type, entry_of, ops_in


def module(body):
    return parse(f"""\
#blocked = #ttg.blocked<{{sizePerThread = [2], threadsPerWarp = [32], warpsPerCTA = [4], order = [0]}}>
module attributes {{"ttg.num-warps" = 4 : i32}} {{
  tt.func public @kernel(%X: !tt.ptr<f32> {{tt.divisibility = 16 : i32}} loc("X"(#loc)), %n: i32 loc(#loc)) {{
    {body}
  }} loc(#loc)
}} loc(#loc)
#loc = loc("caf\\C3\\A9.py":1:0)
#loc1 = loc(callsite("inner.py":7:4 at #loc))
""")


def ops(body):
    return list(ops_in(module(body).kernel))


def test_an_op_has_operands_attributes_types_and_places():
    (op,) = ops("%d = tt.dot %a, %b#1, %c, inputPrecision = tf32 : tensor<16x8xf16> -> tensor<16x4xf32> loc(#loc1)")
    assert (op.results, op.operands, op.attributes) == (["%d"], ["%a", "%b#1", "%c"], {"inputPrecision": "tf32"})
    assert op.types == [Type((16, 8), torch.float16), Type((16, 4), torch.float32)]
    assert op.places == [Place("inner.py", 7, 4), Place("café.py", 1, 0)]


def test_what_a_string_holds_is_not_syntax():
    (op,) = ops('tt.print " %d : { " {hex = false, isSigned = array<i32: 0, 1>} : %n : i32 loc(#loc)')
    assert (op.operands, op.attributes) == (["%n"], {"hex": False, "isSigned": (0, 1)})


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("true", True),
        ("dense<false> : tensor<4xi1>", False),
        ("-3 : i64", -3),
        ("{tt.divisibility = dense<16> : tensor<1xi32>} 32 : i32", 32),
        ("dense<9.99999974E-6> : tensor<4xf32>", 1e-5),
        ("dense<0xFF800000> : tensor<4xf32>", -math.inf),
        ("0x7F80 : bf16", math.inf),
        ("0xFC00 : f16", -math.inf),
    ],
)
def test_a_constant_is_a_python_number(text, number):
    (op,) = ops(f"%c = arith.constant {text} loc(#loc)")
    assert op.constant == number and type(op.constant) is type(number)


@pytest.mark.parametrize("text", ["dense<[1, 2]> : tensor<2xi32>", 'dense<"0x0102"> : tensor<2xi8>', "1.0 : f8E4M3B15"])
def test_any_other_constant_is_refused_when_it_is_used(text):
    (op,) = ops(f"%c = arith.constant {text} loc(#loc)")
    with pytest.raises(CaptureError, match="cannot be read"):
        _ = op.constant


def test_a_loop_passes_its_operands_to_the_parameters_of_its_region():
    loop, _ = ops("""%r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x, %b = %y) -> (f32, f32)  : i32 {
      scf.yield %b, %a : f32, f32 loc(#loc)
    } {tt.num_stages = 3 : i32} loc(#loc)""")
    assert (loop.results, loop.operands) == (["%r#0", "%r#1"], ["%c0", "%n", "%c1", "%x", "%y"])
    assert entry_of(loop.regions[0]).parameters == ["%i", "%a", "%b"] and loop.attributes["tt.num_stages"] == 3
    assert [kind.dtype for kind in loop.attributes["carried"]] == [torch.float32] * 2


def test_jumps_name_blocks_and_what_they_pass():
    body = module("""cf.cond_br %c, ^bb1(%n : i32), ^bb2 loc(#loc)
  ^bb1(%m: i32 loc(#loc)):  // pred: ^bb0
    tt.return loc(#loc)
  ^bb2:  // pred: ^bb0
    tt.return loc(#loc)""").kernel
    assert [block.parameters for block in body.values()] == [["%X", "%n"], ["%m"], []]
    assert entry_of(body).ops[0].jumps == [Jump("^bb1", ["%n"]), Jump("^bb2", [])]


def test_a_laid_out_kernel_has_layouts_and_ops_that_wait():
    body = """%x = tt.load %p : tensor<256x!tt.ptr<f32>, #blocked> loc(#loc1)
    %s = ttg.local_alloc {allocation.offset = 0 : i32} : () -> !ttg.memdesc<4xf32, #shared, #smem> loc(#loc)
    %t = "tt.reduce"(%x) <{axis = 0 : i32}> ({
    ^bb0(%a: f32 loc(#loc), %b: f32 loc(#loc)):
      tt.reduce.return %a : f32 loc(#loc)
    }) {allocation.offset = 16 : i32} : (tensor<256xf32, #blocked>) -> f32 loc(#loc)
    ttg.warp_specialize(%t)
    default {
      gpu.barrier loc(#loc)
    }
    partition0(%u: f32 loc(#loc)) num_warps(4) {
      ttg.warp_return loc(#loc)
    } : (f32) -> () loc(#loc)"""
    lowered = Lowered(module(body), shared_memory=0)
    assert lowered.layout_of(lowered.ops[0]) == Layout([64], (4,), (0,))
    assert [op.name for op in lowered.ops if waits(op)] == ["tt.reduce", "gpu.barrier"]
    assert [op.name for op in lowered.ops if not may_wait(op)] == ["tt.load", "tt.reduce.return", "tt.func"]
