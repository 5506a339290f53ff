import gc
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # subprocesses find stub_envs
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # as in train; spinning threads would slow the other test process


def pytest_collection_finish():
    gc.freeze()  # or each full collection would traverse the objects of every imported library


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if "wandb" in sys.modules:  # its session would keep this directory and these variables
        sys.modules["wandb"].teardown()


@pytest.fixture
def traced_graphs(monkeypatch):
    """Record each graph that torch traces, and run it without generating code."""
    graphs = []

    def record_graph(graph, inputs, options):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    return graphs
