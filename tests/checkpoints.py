import warnings

import pytest


def through_distributed_checkpoint(source, target, folder):
    """As a sharded run resumes: the checkpoint is loaded into the fresh object's own ``state_dict()``."""
    pytest.importorskip("torch", minversion="2.3")
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage")
        dcp.save({"part": source}, checkpoint_id=folder)
        dcp.load({"part": target}, checkpoint_id=folder)
