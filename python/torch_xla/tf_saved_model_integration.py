"""Export to TensorFlow. With `python -m`, it turns a saved export into a SavedModel."""

import argparse

from podling.export.module import StableHLOGraphModule
from podling.export.saved_model import (
    SERVING_KEY,
    make_tf_function,
    save_stablehlo_graph_as_tf,
    save_torch_module_as_tf_saved_model,
)

__all__ = ["make_tf_function", "save_stablehlo_graph_as_tf", "save_torch_module_as_tf_saved_model"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Turn an export into a SavedModel.")
    parser.add_argument("input_dir", help="what save_as_stablehlo wrote")
    parser.add_argument("output_dir")
    parser.add_argument("-k", "--serving_key", default=SERVING_KEY)
    parser.add_argument("-a", "--function_alias", default="")
    given = parser.parse_args()
    module = StableHLOGraphModule.load(given.input_dir)
    save_stablehlo_graph_as_tf(module, given.output_dir, given.serving_key, given.function_alias)


if __name__ == "__main__":
    main()
