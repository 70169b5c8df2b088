"""A small job whose last rank does something wrong before step 3: faulty_job.py FAULT OPTIONS [STAGE]"""

import ctypes
import json
import os
import signal
import sys
import threading

import torch
import torch.distributed as dist

from freestep import local_job
from toys import Routed, inputs
from training import config, seeded, start

fault, options = sys.argv[1], json.loads(sys.argv[2])
local_job.join()
rank, world = dist.get_rank(), dist.get_world_size()
model = seeded(Routed)
stage = int(sys.argv[3]) if len(sys.argv) > 3 else 3
engine = start(model, config(stage, freestep={"enabled": True, **options}, gradient_accumulation_steps=1))


def valid_but_unusual():
    """The ranks do these in different orders, and each in turn is slow to come."""
    pair, background = dist.new_group([0, 1]), dist.new_group()
    thread = threading.Thread(target=dist.barrier, args=[background])
    one, two = torch.ones(1), torch.ones(2)
    if rank == 0:
        thread.start()
        works = [dist.all_reduce(two, group=pair, async_op=True), dist.isend(one, 1)]
        dist.barrier()
    else:
        threading.Event().wait(0.8)
        dist.barrier()
        threading.Event().wait(0.8)
        thread.start()
        works = [dist.irecv(one, 0), dist.all_reduce(two, group=pair, async_op=True)]
    for work in works:
        work.wait()
    thread.join()


def collate(samples):
    if rank == 1 and samples == [5]:
        raise ValueError("sample 5 has no answer")
    return samples[0]


if fault == "collator":
    teacher = start(seeded(Routed), config(freestep={"enabled": True, **options}), optimizer=None)
    for key in torch.utils.data.DataLoader(range(rank, 20, 2), collate_fn=collate):
        engine.backward((engine(inputs(key)) - teacher(inputs(key), [0] * key)).sum())
        engine.step()

for step in range(1, 25 if fault == "none-drift" else 5):
    route = [0, 1, 2]
    culprit = step == 3 and rank == world - 1
    if fault == "valid" and step == 3:
        valid_but_unusual()
    elif fault == "mismatch" and step == 3:
        dist.all_reduce(torch.ones(1 + rank))
    elif fault == "none-drift":
        for _ in range(100):
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(None))
    elif fault == "diverge" and step >= 3 and rank == 1:
        route = [0, 4, 2]
    elif fault == "crash" and culprit:
        model.layers[1].linear.register_forward_hook(lambda *_: os.abort())
    elif fault == "raise" and culprit:
        raise IndexError("<img src=x onerror=alert(1)>")
    elif fault == "save" and culprit:
        engine.save_checkpoint(os.environ["FREESTEP_RECORDS"])
    elif fault == "recv" and culprit:
        dist.recv(torch.ones(1), 0)
    elif fault == "stop" and culprit:
        print("stopping", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "fewer" and step == 3 and rank == 0:
        break
    engine.backward(engine(inputs(step), route).sum())
    engine.step()
dist.barrier()
if fault == "none-drift":
    os._exit(0)
dist.destroy_process_group()
