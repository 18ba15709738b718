"""Trains with Ray Train on the cluster that is running.

python ray_driver.py ddp|spmd FOLDER [raise|die]
"""

import sys

import ray
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.torch.xla import TorchXLAConfig
from torch.nn.parallel import DistributedDataParallel


def work(config):
    from schedulers import training

    if config["how"] == "spmd":
        return training.spmd(*config["arguments"])
    model, batches = training.model_and_batches()
    own = training.own_rows(batches, dist.get_rank(), dist.get_world_size())
    training.train(DistributedDataParallel(model.to("xla")), own, *config["arguments"])


def main(how, folder, fault=None):
    is_spmd = how == "spmd"
    ray.init(runtime_env={"env_vars": {"XLA_USE_SPMD": "1"}} if is_spmd else None)
    each = 2 if is_spmd or fault else 1  # of a node's two CPUs
    TorchTrainer(
        work,
        train_loop_config={"how": how, "arguments": (folder, fault)},
        torch_config=TorchXLAConfig(),
        scaling_config=ScalingConfig(num_workers=4 // each, resources_per_worker={"CPU": each}),
        run_config=RunConfig(
            storage_path=f"{folder}/ray", failure_config=FailureConfig(int(fault == "die"))
        ),
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
