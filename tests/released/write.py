"""Writes the files that the installed checkmate_py stores, for later releases to be tested on.

python tests/released/write.py tests/released/COMMIT
"""

import copy
import pickle
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import checkmate_py as cm


def cnn(activation=nn.ReLU, depth=3):
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), activation(), nn.Dropout(0.1))
        for _ in range(depth)
    )
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return model, (torch.randn(8, 3, 18, 18),), {}


def gpt2(**changes):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 64, "vocab_size": 64}
    config = transformers.GPT2Config(**sizes | changes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config).train(), torch.randint(64, (4, 64))
    return model, (), {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def write(folder, build):
    model, args, kwargs = build()
    stem = folder / build.__name__
    schedule = cm.plan(model, args, kwargs, "60%", time_limit=2)
    schedule.save(f"{stem}.pkl")
    schedule.save(f"{stem}.json")
    cm.extract(model, args, kwargs).save(f"{stem}.problem.json")
    for name, options in (("optimized", {"budget": "min"}), ("scheduled", {"schedule": schedule})):
        planned = cm.optimize(copy.deepcopy(model), time_limit=2, **options)
        planned(*args, **kwargs)
        torch.save(planned, f"{stem}.{name}.pt")
    torch.save(cm.freeze(model, args, kwargs, time_limit=1), f"{stem}.frozen.pt")


def write_objects(folder):
    """What the public functions return, as `pickle` stores it."""
    model, args, _ = cnn(depth=1)
    schedule = cm.plan(model, args, budget="90%", time_limit=1)
    problem = schedule.problem
    try:
        cm.solve(problem, 1)
    except cm.BudgetTooSmall as error:
        refusal = error
    objects = {
        "schedule": schedule,
        "replay": cm.simulate(problem, schedule.steps),
        "refusal": refusal,
        "verdict": cm.verify(cm.optimize(copy.deepcopy(model), schedule=schedule), args),
        "sharing": cm.share_buffers(schedule),
        "comparison": cm.compare(problem, budgets=["100%"], solvers=["keep-all"], jobs=1),
        "report": cm.report(schedule),
        "limit": cm.max_batch(model, args, memory="1MiB", time_limit=0.1),
        "function": cm.optimize,
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for build in (cnn, gpt2):
        write(Path(sys.argv[1]), build)
    write_objects(Path(sys.argv[1]))
