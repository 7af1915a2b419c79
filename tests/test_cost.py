"""The cost model against hand arithmetic and XLA's own count, and 8x7B's graphs against it."""

import pytest
from jaxlib import _hlo, _jax

from neuron_mixtral.backends.sim import cpu_devices
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.compile.cost import graph_cost
from neuron_mixtral.compile.graphs import lower_all
from neuron_mixtral.verify.probes import Probe
from tests import commands, models

# One rank's share of 8x7B at 8 ranks, in elements.
EXPERT, ATTENTION = 3 * 4096 * 1792, 4096 * (4 + 1 + 1 + 4) * 128
HEAD, ROUTER, ROW_CONTEXT = 4000 * 4096, 8 * 4096, 2 * 2048 * 128


def needed_bytes(experts, rows):
    return 2 * (32 * (experts * EXPERT + ATTENTION + 2 * ROUTER + rows * ROW_CONTEXT) + HEAD)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return models.config_only(tmp_path_factory.mktemp("8x7b"), models.REAL_8X7B)


@pytest.fixture(scope="module")
def graphs(source):
    flags = "--tp-degree", "8", "--batch-size", "1,8,32", "--chunk-size", "2048"
    [report] = commands.run("plan", source, "--graphs", "--json", *flags).records()
    return {(graph["batch"], graph["width"]): graph for graph in report["graphs"]}


@pytest.mark.parametrize(("batch", "experts"), [(1, 2), (8, 8), (32, 8)])
def test_decoding_moves_little_more_than_it_needs(graphs, batch, experts):
    graph, needed = graphs[batch, 1], needed_bytes(experts, batch)
    assert graph["needed_bytes"] == pytest.approx(needed, rel=1e-3)
    assert needed < graph["memory_bytes"] <= 1.1 * needed
    assert graph["all_reduces"] == 64
    assert graph["host_bytes"] == batch * 4 * (4 + 5 + 2)  # a row, a draw, an id and its logprob


def test_bytes_at_batch_one_by_hand(graphs):
    tables = 2 * 32000 * 512 + 4 * 2048 * 128  # gathered for no product, so counted whole
    norms, written, fed = 2 * 65 * 4096, 2 * 64 * 128, 4 * (4 + 5)
    assert graphs[1, 1]["memory_bytes"] == needed_bytes(2, 1) + tables + norms + written + fed
    copies = graphs[1, 1]["memory_bytes_at_most"] - graphs[1, 1]["memory_bytes"]
    assert copies == pytest.approx(2 * 2 * 32 * (2 * EXPERT + ROW_CONTEXT), rel=1e-4)


def test_rows_in_slot_order_copy_nothing(graphs):
    assert graphs[32, 1]["memory_bytes_at_most"] < 1.001 * graphs[32, 1]["memory_bytes"]


def test_a_long_prefill_does_little_more_arithmetic_than_it_needs(graphs):
    products = 2048 * 32 * (2 * EXPERT + ATTENTION + ROUTER) + HEAD
    needed = 2 * products + 4 * 32 * 4 * 128 * 2048 * 2049 // 2
    assert graphs[1, 2048]["needed_operations"] == needed
    assert needed < graphs[1, 2048]["operations"] <= 1.6 * needed


def test_arithmetic_agrees_with_xla(source, tmp_path):
    flags = "--hlo-only", "--tp-degree", "8", "--batch-size", "1,8,32", "--chunk-size", "2048"
    assert commands.run("compile", source, "--output", tmp_path / "a", *flags).status == 0
    [report] = commands.run("plan", tmp_path / "a", "--graphs", "--json").records()
    for graph in report["graphs"]:
        path = tmp_path / "a/graphs/b{batch}-w{width}-c{context}.hlo".format(**graph)
        module = _hlo.XlaComputation(path.read_bytes()).as_hlo_module()
        theirs = _jax.hlo_module_cost_analysis(cpu_devices(1)[0].client, module)
        expected = theirs["flops"] + theirs["transcendentals"]
        assert graph["operations"] == pytest.approx(expected, rel=1e-3)
    assert "not measured" in commands.run("plan", tmp_path / "a", "--graphs").out


def test_a_large_intermediate_costs_a_write_and_a_read(monkeypatch):
    [graph] = lower_all([Probe("double")], Cache())
    table = 48 * 32 * 4
    assert graph_cost(graph, ()).memory_bytes == table
    monkeypatch.setattr("neuron_mixtral.compile.cost.ON_CHIP_BYTES", table - 1)
    assert graph_cost(graph, ()).memory_bytes == 3 * table
