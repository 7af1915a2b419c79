"""What the CPU backend asks of the system's memory as it runs."""

import os
import platform
import subprocess
import sys

import pytest

from tests.models import random_model

LAYERS, TOKENS, WIDTH = 8, 128, 4096
# A layer's gates and ups, for two experts a token, in float32.
PAGES_A_LAYER = 2 * 2 * TOKENS * WIDTH * 4 // os.sysconf("SC_PAGE_SIZE")
FAULTS_IN_A_PREFILL = f"""
import ctypes, resource, sys
from neuron_mixtral import NeuronMixtral

libc = ctypes.CDLL("libc.so.6")
libc.prctl(41, 1, 0, 0, 0)  # no huge pages, which would hide faults
libc.mallopt(-3, 131072)  # glibc's first mmap threshold, or it would depend on what was freed
model = NeuronMixtral.from_pretrained(sys.argv[1], backend="torch", max_length=256)
faults = []
for token in range(3, 9):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model.generate([token] * {TOKENS}, max_new_tokens=1)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(min(faults))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")
def test_layers_reuse_their_temporaries_unless_the_user_has_tuned_malloc(tmp_path):
    saved = random_model(tmp_path, num_hidden_layers=LAYERS, intermediate_size=WIDTH)

    def faults(**variables):
        command = [sys.executable, "-c", FAULTS_IN_A_PREFILL, saved.path]
        return int(subprocess.check_output(command, env=os.environ | variables, timeout=600))

    assert faults() < PAGES_A_LAYER
    assert faults(MALLOC_MMAP_THRESHOLD_="131072") > LAYERS // 2 * PAGES_A_LAYER
