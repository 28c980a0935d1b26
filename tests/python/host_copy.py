"""Copies of the installed MXNet with another library or layout, which stand for other builds of it.

`python host_copy.py FOLDER` makes FOLDER/mxnet without a SONAME, as MXNet's Makefile builds it.
`python host_copy.py FOLDER LIBRARIES` makes a source tree, and puts such a library into LIBRARIES.
"""

import importlib.util
import re
import struct
import subprocess
import sys
from pathlib import Path

INSTALLED = Path(importlib.util.find_spec("mxnet").origin).parent
THIRD_PARTY = {
    "dlpack": "3rdparty/dlpack/include",
    "dmlc": "3rdparty/dmlc-core/include",
    "mshadow": "3rdparty/mshadow",
    "nnvm": "3rdparty/tvm/nnvm/include",
}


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


def source_tree(root):
    """Lays out all but the libraries as MXNet's repository does, and returns the package."""
    places = {"src/lib_api.cc": "src", "include/mxnet": "include"}
    places |= {f"include/{name}": place for name, place in THIRD_PARTY.items()}
    for entry in INSTALLED.iterdir():
        if entry.name not in ("include", "src", "__pycache__") and ".so" not in entry.suffixes:
            places[entry.name] = "python/mxnet"
    for name, place in places.items():
        (root / place).mkdir(parents=True, exist_ok=True)
        (root / place / Path(name).name).symlink_to(INSTALLED / name)
    return root / "python/mxnet"


def without_soname(library):
    """Gives its entry in the dynamic section a tag that means nothing in a library."""
    soname, debug, entry = 14, 21, struct.Struct("<qQ")
    listing = subprocess.check_output(["readelf", "-d", INSTALLED / "libmxnet.so"], text=True)
    place = int(re.search(r"0x[0-9a-f]+", listing)[0], 16)
    while entry.unpack_from(library, place)[0] != soname:
        place += entry.size
    return library[:place] + entry.pack(debug, 0) + library[place + entry.size :]


if __name__ == "__main__":
    folder, *libraries = map(Path, sys.argv[1:])
    if libraries:
        source_tree(folder)
        for library in INSTALLED.glob("lib*.so*"):
            edit = without_soname if library.name == "libmxnet.so" else bytes
            (libraries[0] / library.name).write_bytes(edit(library.read_bytes()))
    else:
        copy_mxnet(folder, without_soname)
