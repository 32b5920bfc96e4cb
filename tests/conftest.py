import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Set before anything imports these libraries; child processes inherit them.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
)
if "PYTEST_XDIST_WORKER" in os.environ:
    # Spinning thread pools in parallel test processes slow each other down many times over.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_precision_is_left_behind():
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 sets it, and later Trainers would follow it
