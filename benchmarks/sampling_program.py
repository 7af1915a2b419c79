"""A transformers-neuronx program. Usage: LIBRARY MODEL TP_DEGREE BATCH. Needs only that library."""

import importlib
import json
import sys
import time

import torch

PROMPT, NEW = 128, 64

library, source, degree, batch = (
    importlib.import_module(sys.argv[1]),
    sys.argv[2],
    *map(int, sys.argv[3:]),
)
model = library.MixtralForSampling.from_pretrained(
    source, amp="bf16", tp_degree=degree, batch_size=batch, n_positions=256
)
model.to_neuron()
torch.manual_seed(0)


def measure() -> dict:
    ids, began = torch.randint(3, 200, (batch, PROMPT)), time.perf_counter()
    logits = model(ids, None, None)
    prefilled = time.perf_counter()
    for position in range(PROMPT, PROMPT + NEW):
        logits = model(logits.argmax(-1, keepdim=True), torch.tensor([position]).int(), None)
    decode = batch * NEW / (time.perf_counter() - prefilled)
    return {"prefill": batch * PROMPT / (prefilled - began), "decode": decode}


with torch.inference_mode():
    measure()
    print(json.dumps(measure()))
