"""Files that released versions wrote. They are never written again: later ones must open them."""

import shutil
from pathlib import Path


def unpack_0e351c1(folder):
    """Makes heads/, shards/ and trainer/ there, and write.py, which that commit ran for them."""
    shutil.unpack_archive(Path(__file__).with_name("released-0e351c1.tar.xz"), folder)
    return folder
