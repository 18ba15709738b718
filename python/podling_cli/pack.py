"""The options of `podling pack`."""

from typing import Annotated

from typer import Argument, Context, Option

from podling_host.base.errors import CommandError
from podling_host.storage import defaults

_INTERRUPTED = 130


def pack(
    context: Context,
    source: Annotated[
        str, Argument(metavar="SRC", help="A folder or URL, with a subfolder for each class.")
    ],
    dest: Annotated[str, Argument(metavar="DEST", help="A folder or URL, such as gs://BUCKET/x.")],
    labels: Annotated[
        str | None, Option(metavar="CSV", help="A table with the label of each file or folder.")
    ] = None,
    file_column: Annotated[str | None, Option(help="The table's column of files.")] = None,
    label_column: Annotated[str | None, Option(help="The table's column of labels.")] = None,
    encoding: Annotated[str, Option(help="The table's encoding.")] = defaults.ENCODING,
    extensions: Annotated[
        str | None, Option(help="The kinds of file to pack, such as wav,flac. By default, images.")
    ] = None,
    test_fraction: Annotated[
        float, Option(help="The share of each class to hold out, in whole videos.")
    ] = 0.0,
    video: Annotated[
        str | None,
        Option(help="What makes files one video: folder, name, a column of the table, or file."),
    ] = None,
    resize: Annotated[
        str | None, Option(help="Shrink to a shorter side (256), or scale and crop (224x224).")
    ] = None,
    levels: Annotated[
        str | None,
        Option(help="Black and white in 16-bit and float images (0:4095), or each for their own."),
    ] = None,
    shard_size: Annotated[str, Option(help="About how large.")] = defaults.SHARD_SIZE,
    seed: Annotated[int, Option(help="For the split and the order.")] = 0,
    skip_corrupt: Annotated[
        bool, Option("--skip-corrupt", help="List unreadable images and go on.")
    ] = False,
    skip_unlabelled: Annotated[
        bool, Option("--skip-unlabelled", help="Leave out files that the table lacks.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace all that was packed to DEST before.")
    ] = False,
) -> None:
    """Pack a folder of files into shards for podling.data.ShardedDataset.

    If it is interrupted, run it again without --overwrite: it goes on where it stopped.
    """
    from podling.data.pack import writer
    from podling.data.pack.options import Options

    flags = {name: it for name, it in context.params.items() if name not in ("source", "dest")}
    try:
        print(writer.describe(writer.pack(source, dest, Options(**flags))))
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    except KeyboardInterrupt:
        again = "begins anew" if overwrite else "goes on"
        raise CommandError(f"interrupted. The same command {again}.", _INTERRUPTED) from None
