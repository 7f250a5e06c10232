"""Lightning's checkpoints at a URL, where nothing can be renamed.

A folder counts once it has its manifest. A bucket lets a file and a folder have the same name, and then the
folder counts, so a checkpoint changes its kind without a moment in which there is none.
"""

from lightning.pytorch.callbacks import ModelCheckpoint
from upath import UPath

from torchtpuemb._paths import names_in
from torchtpuemb.checkpoint.directory import MANIFEST, has_checkpoint


def last_checkpoints(saver: ModelCheckpoint, folder: UPath) -> set[str]:
    """The candidates for `ckpt_path="last"`, of which Lightning takes the newest.

    Its own list drops the URL's scheme, so it finds none. A folder has no date, so its manifest is listed.
    """
    found = set()
    for path in map(folder.joinpath, names_in(folder)):
        if path.name.startswith(saver.CHECKPOINT_NAME_LAST) and path.suffix == saver.FILE_EXTENSION:
            if has_checkpoint(path):
                found.add(str(path / MANIFEST))
            elif path.is_file():
                found.add(str(path))
    return found
