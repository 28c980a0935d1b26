"""Copies of the installed MXNet with an edited libmxnet.so, which stand for other builds of it.

`python host_copy.py FOLDER` makes FOLDER/mxnet without a SONAME, as MXNet's Makefile builds it.
"""

import importlib.util
import re
import struct
import subprocess
import sys
from pathlib import Path

INSTALLED = Path(importlib.util.find_spec("mxnet").origin).parent


def copy_mxnet(folder, edit):
    """Returns the copy's library, which holds edit(the original's bytes)."""
    (folder / "mxnet").mkdir(parents=True)
    for entry in INSTALLED.iterdir():
        target = folder / "mxnet" / entry.name
        if entry.name == "libmxnet.so":
            target.write_bytes(edit(entry.read_bytes()))
        else:
            target.symlink_to(entry)
    return folder / "mxnet/libmxnet.so"


def _without_soname(library):
    """Gives its entry in the dynamic section a tag that means nothing in a library."""
    soname, debug, entry = 14, 21, struct.Struct("<qQ")
    listing = subprocess.check_output(["readelf", "-d", INSTALLED / "libmxnet.so"], text=True)
    place = int(re.search(r"0x[0-9a-f]+", listing)[0], 16)
    while entry.unpack_from(library, place)[0] != soname:
        place += entry.size
    return library[:place] + entry.pack(debug, 0) + library[place + entry.size :]


if __name__ == "__main__":
    copy_mxnet(Path(sys.argv[1]), _without_soname)
