"""An engine over a runner that takes no time, for counting steps and timing the host."""

from neuron_mixtral.batching.admission import ADMISSIONS
from neuron_mixtral.batching.buckets import bucket_list
from neuron_mixtral.batching.scheduler import Scheduler
from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.batching.slots import Slots
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.core.step import Sampled
from neuron_mixtral.engine.loop import Engine
from neuron_mixtral.engine.request import Request

EOS = 0


class InstantRunner:
    overlaps = True

    def __init__(self, shape):
        self.buckets, self.steps = bucket_list(shape, shape.positions), []
        self.ring, self.window = shape.positions, None

    def launch(self, step):
        self.steps.append(step)
        return lambda: [Sampled(1000, -1.0)] * len(step.rows)


def make_engine(runner, shape, batching="continuous"):
    slots = Slots(shape.slots, runner.ring, runner.window)
    return Engine(runner, Scheduler(ADMISSIONS[batching], slots, shape.chunk_size, runner.buckets))


def submit(engine, prompt, count, max_length=10_000):
    params = SamplingParams(max_new_tokens=count)
    request = Request(Sequence(prompt, params, {EOS: "eos"}, max_length), None)
    engine.add(request)
    return request


def drain(engine):
    while engine.busy:
        engine.step()
    return engine.counters.steps
