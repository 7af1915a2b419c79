"""Runs a graph for the stand-in libnrt, on XLA's CPU client, straight from its tensors' memory."""

import ctypes
import functools
import os

import jax
import numpy as np
from jaxlib import _hlo, _jax

from neuron_mixtral.backends.sim import cpu_devices
from neuron_mixtral.compile import hlo


@functools.lru_cache(32)
def _compiled(data, ranks):
    devices = cpu_devices(ranks)
    options = _jax.CompileOptions()
    options.num_replicas = ranks
    options.device_assignment = _jax.DeviceAssignment.create(np.array([[d.id] for d in devices]))
    module, listed = _jax.mlir.hlo_to_stablehlo(data), _jax.DeviceList(tuple(devices))
    shapes = _hlo.XlaComputation(data).program_shape().parameter_shapes()
    return devices[0].client.compile_and_load(module, listed, options), shapes, devices


def execute(graph, size, ranks, table, count):
    """`table` is the address of [ranks, count] addresses: a rank's inputs, then its outputs."""
    executable, shapes, devices = _compiled(ctypes.string_at(graph, size), ranks)
    addresses = np.frombuffer(ctypes.string_at(table, 8 * ranks * count), np.uint64)
    addresses = addresses.reshape(ranks, count).T.tolist()
    everywhere = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, "rank"), jax.P())

    def argument(shape, copies):
        dimensions, dtype = shape.dimensions(), shape.numpy_dtype()
        size = int(np.prod(dimensions)) * dtype.itemsize
        parts = [
            jax.device_put(np.frombuffer(ctypes.string_at(at, size), dtype).reshape(dimensions), d)
            for at, d in zip(copies, devices, strict=True)
        ]
        return jax.make_array_from_single_device_arrays(dimensions, everywhere, parts)

    results = executable.execute_sharded(list(map(argument, shapes, addresses)))
    outputs = results.disassemble_into_single_device_arrays()
    for parts, copies in zip(outputs, addresses[len(shapes) :], strict=True):
        for part, address in zip(parts, copies, strict=True):
            data = np.asarray(part).tobytes()
            ctypes.memmove(address, data, len(data))

    if os.environ.get("STAND_IN_MISCOMPILE") in _opcodes(ctypes.string_at(graph, size)):
        for copies in addresses[len(shapes) :]:
            ctypes.memset(copies[0], 0, 4)


def _opcodes(data):
    return {instruction.opcode for instruction in hlo.entry(hlo.parse(data)).instructions}
