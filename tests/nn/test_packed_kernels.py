"""The packed operators against their equations in float64: on a GPU if there is one, else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from relvqa.nn.kernels import packed_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton", "3.6" if DEVICE == "cuda" else "3.9")  # the interpreter of 3.6 fails with NumPy 2.6
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []
# The interpreter stores bfloat16 as integers, and multiplies those.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# An empty graph, one without keys, one without queries, and two that exceed a block.
QUERY_COUNTS, KEY_COUNTS = [0, 2, 0, 33, 1], [0, 0, 3, 5, 70]
PAIR_COUNT = 33 * 5 + 70
PAD_COUNT = 9

COMPILE_SCRIPT = """
import json, sys
import packed_triton, triton
from triton.backends.compiler import GPUTarget

for name, types, constants in json.load(sys.stdin):
    kernel = getattr(packed_triton, name)
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind != "fp32"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 2, "num_stages": 1})
    print(len(compiled.asm["cubin"]))
"""


def create_offsets():
    """`offsets` and `row_offsets`."""
    query_counts, key_counts = torch.tensor(QUERY_COUNTS), torch.tensor(KEY_COUNTS)
    row_offsets = torch.cat([torch.zeros(1, dtype=torch.long), key_counts.repeat_interleave(query_counts).cumsum(0)])
    return packed_ops.compute_pair_offsets(query_counts, key_counts).to(DEVICE), row_offsets.to(DEVICE)


def create_inputs(dtype, heads, width):
    """The queries, the keys and values as one tensor, and a bias."""
    query = torch.randn(sum(QUERY_COUNTS), heads, width, dtype=dtype)
    key_value = torch.randn(sum(KEY_COUNTS), 2, heads, width, dtype=dtype)
    bias = torch.randn(heads, PAIR_COUNT + PAD_COUNT)
    bias[torch.rand_like(bias) < 0.3] = -torch.inf
    bias[:, :5] = -torch.inf  # a row without edges
    bias[:, PAIR_COUNT:] = torch.nan  # the padding is never read
    return [tensor.to(DEVICE).requires_grad_() for tensor in (query, key_value, bias)]


def run_operators(query, key_value, bias):
    offsets, row_offsets = create_offsets()
    key, value = key_value.unbind(1)
    scores = packed_ops.compute_products(query, key, offsets, bias.shape[1], query.shape[2] ** -0.5)
    weight = packed_ops.softmax_segments(scores + bias, row_offsets)
    return packed_ops.aggregate_values(weight, value, offsets, len(query), 0.5, False), weight


def run_equations(query, key_value, bias):
    pair_counts = [rows * columns for rows, columns in zip(QUERY_COUNTS, KEY_COUNTS, strict=True)]
    graphs = query.split(QUERY_COUNTS), key_value.split(KEY_COUNTS), bias[:, :PAIR_COUNT].split(pair_counts, 1)
    outputs, weights = [], []
    for queries, senders, biases in zip(*graphs, strict=True):
        keys, values = senders.unbind(1)
        scores = torch.einsum("ihd,jhd->hij", queries, keys) * query.shape[2] ** -0.5
        numerator = (scores + biases.view_as(scores)).exp()
        alpha = numerator / numerator.sum(2, keepdim=True).clamp(min=1e-100)
        outputs.append(0.5 * torch.einsum("hij,jhd->ihd", alpha, values))
        weights.append(alpha.flatten(1))
    padding = bias.new_zeros(len(bias), PAD_COUNT)
    return torch.cat(outputs), torch.cat([*weights, padding], 1)


@pytest.mark.parametrize(
    ("dtype", "heads", "width"), [(torch.float32, 1, 70), *((dtype, 3, 4) for dtype in DTYPES[1:])], ids=str
)
def test_outputs_and_gradients_match_the_equations(dtype, heads, width):
    inputs = create_inputs(dtype, heads, width)
    actual = run_operators(*inputs)
    expected = run_equations(*(tensor.double() for tensor in inputs))
    cotangents = [torch.randn_like(tensor) for tensor in actual]
    actual += torch.autograd.grad(actual, inputs, cotangents)
    expected += torch.autograd.grad(expected, inputs, [tensor.double() for tensor in cotangents])
    for value, reference in zip(actual, expected, strict=True):
        assert (value - reference).norm() < TOLERANCES[dtype] * reference.norm()


def test_float64_is_refused():
    with pytest.raises(TypeError, match="float64"):
        run_operators(*create_inputs(torch.float64, 1, 4))


def test_the_kernels_are_compiled_for_an_h100(monkeypatch, tmp_path):
    types = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", int: "i32", float: "fp32"}
    launches = {}

    def record_launch(name, grid, arguments, options):
        launch = name, [types[getattr(value, "dtype", type(value))] for value in arguments], options
        launches[repr(launch)] = launch

    monkeypatch.setattr(packed_ops, "_launch_kernel", record_launch)
    run_operators(*create_inputs(torch.bfloat16, 16, 64))[0].sum().backward()
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(packed_ops.__file__).parent), *sys.path])  # avoids torch
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    sizes = subprocess.check_output(command, input=json.dumps(list(launches.values())), env=environment, text=True)
    assert [int(size) > 0 for size in sizes.split()] == [True] * 5
