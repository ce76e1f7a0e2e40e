"""structeq as a test of PyTorch's own compiler."""

import pytest

import structeq
from benchmarks import compilers


def test_an_attention_pattern_equals_its_replacement_and_no_other():
    patterns = {number: rest for number, *rest in compilers.attention_patterns()}
    (dividing, replacement, inputs), (multiplying, _, _) = patterns["1"], patterns["2"]
    assert "query.grad" in structeq.assert_equivalent(dividing, replacement, inputs).to_dict()["proved"]
    assert structeq.compare(multiplying, replacement, inputs).verdict == "different"


@pytest.mark.parametrize("partition", compilers.PARTITIONS, ids=lambda partition: partition.__name__)
def test_a_partitioned_graph_equals_eager(partition):
    production = compilers.partitioned(compilers.block, compilers.BLOCK_INPUTS, partition)
    report = structeq.assert_equivalent(compilers.block, production, compilers.BLOCK_INPUTS)
    assert "qkv.grad" in report.to_dict()["proved"]
