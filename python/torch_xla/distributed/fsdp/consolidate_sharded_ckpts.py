"""Joins the checkpoints of XlaFullyShardedDataParallel's ranks into one file."""

import argparse

from torch_xla.distributed.fsdp.state_dict_utils import consolidate_sharded_model_checkpoints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt_prefix", required=True, help="how the shards' paths begin")
    parser.add_argument("--ckpt_suffix", default="*.pth", help="a pattern for the rest of them")
    parser.add_argument("--save_path", default="", help="default: PREFIX_consolidated.pth")
    _, path = consolidate_sharded_model_checkpoints(**vars(parser.parse_args()))
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
