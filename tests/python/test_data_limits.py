"""Files beyond the stated limits are refused under a cap on memory, and photos are not."""

import json
import os
import pickle
import struct
import subprocess
import sys

import numpy as np

from face_sets import encoded, pack, picture, records_of, write_folders, write_pairs, write_records

# Each case may take 200 MiB. The large files are sparse.
SCRIPT = """
import json, pathlib, resource, sys, warnings
from mxop_ext.data import DataError, FaceFolders, FaceRecords, verify

def run(path):
    if path.is_file():
        return verify(lambda images: images.asnumpy()[:, :, 0], path)
    faces = (FaceRecords if (path / "train.rec").exists() else FaceFolders)(path, size=112)
    return [faces.pixels(index)[0].shape for index in range(len(faces))][-1]

warnings.simplefilter("ignore")
run(pathlib.Path(sys.argv[1], "whole.bin"))  # Starts MXNet's threads.
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
results = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            result = run(path)
        except (DataError, MemoryError) as error:
            result = repr(error)
    results[path.name] = " ".join([str(result), *(str(notice.message) for notice in notices)])
print(json.dumps(results))
"""
FLAGS, HUGE = [True, False] * 500, struct.pack("<Q", 1 << 32)


def sparse(path, length, start=b""):
    path.write_bytes(start)
    os.truncate(path, length)


def holding(content):
    return lambda path: path.write_bytes(content)


def pickled(images):
    return lambda path: path.write_bytes(pickle.dumps((images(), FLAGS)))


def in_a_folder(name, write):
    def make(folder):
        write_folders(folder, [0] * 8)
        write(folder / "person 0" / name)

    return make


def video(length):
    return lambda path: sparse(path, length, b"\0\0\0\x18ftypmp42")


def jpeg_of(width, height):
    """Only its first pixels are stored, which is valid enough to be decoded."""
    content = encoded(np.zeros((16, 16, 3), "uint8"), "JPEG")
    start = content.index(b"\xff\xc0") + 5
    return content[:start] + struct.pack(">HH", height, width) + content[start + 4 :]


def long_record(folder):
    folder.mkdir()
    write_records(folder, records_of(header=False))
    content, last = (folder / "train.rec").read_bytes(), pack(0.0, picture(0))
    start = content[:4] + struct.pack("<I", (1 << 29) - 1) + content[8:]
    sparse(folder / "train.rec", 1 << 30, start)
    with (folder / "train.rec").open("ab") as file, (folder / "train.idx").open("a") as index:
        file.write(content[:4] + struct.pack("<I", len(last)) + last + bytes(-len(last) % 4))
        index.write(f"99\t{1 << 30}\n")


def many_labels(folder):
    folder.mkdir()
    write_records(folder, {0: pack(np.zeros(8 << 20, "float32"), picture(0))})


def long_property(folder):
    folder.mkdir()
    write_records(folder, records_of())
    sparse(folder / "property", 3 << 30)


CASES = {
    "whole.bin": (write_pairs, "accuracy"),
    "nested key.bin": (holding(b"})" + b"\x85" * 10**6 + b"Ns."), "no dict or set"),
    "nested member.bin": (holding(b"()" + b"\x85" * 10**5 + b"\x91."), "no dict or set"),
    "nested.bin": (holding(b")" + b"\x85" * 10**5 + b"."), "must hold a list"),
    "memo.bin": (holding(b"\x80\x02Nr\0\0\0\x09."), "must hold a list"),
    "frame.bin": (holding(b"\x95" + HUGE), "is damaged"),
    "bytes.bin": (holding(b"\x8e" + HUGE), "is damaged"),
    "bytearray.bin": (holding(b"\x96" + HUGE), "is damaged"),
    "bytes of a number.bin": (holding(b"cbuiltins\nbytes\nI4000000000\n\x85R."), "is damaged"),
    "instructions.bin": (holding(b"(" * 2_000_001), "more than 2,000,000 instructions"),
    "one array.bin": (pickled(lambda: [np.zeros(2 << 20, "uint8")] * 2000), "0 is unusable"),
    "one text.bin": (
        holding(b"c_codecs\nencode\nq\0V" + b"a" * 10**6 + b"\n\x85q\1" + b"h\0h\1R" * 2000),
        "asks for more bytes than it holds",
    ),
    "one image.bin": (pickled(lambda: [picture(1)] * 2000), "on 1000 pairs"),
    "pixels.bin": (pickled(lambda: [jpeg_of(9000, 9000)] * 2000), "the limit is 16,777,216"),
    "later pixels.bin": (pickled(lambda: [picture(1), jpeg_of(2000, 2000)] * 1000), "pass size="),
    "video.bin": (video(3 << 30), "may have 2 GiB"),
    "video.txt": (video(3 << 30), "may have 16 MiB"),
    "mp4": (in_a_folder("a.mp4", video(3 << 30)), "an image may have 256 MiB"),
    "jpg": (in_a_folder("a.jpg", video(3 << 30)), "an image may have 256 MiB"),
    "short mp4": (in_a_folder("a.mp4", video(250 << 20)), "a.mp4: not an image"),
    "short jpg": (in_a_folder("a.jpg", video(250 << 20)), "a.jpg: not an image"),
    "beyond a photo": (in_a_folder("a.jpg", holding(jpeg_of(20000, 20000))), "250,000,000"),
    "photo": (in_a_folder("a.jpg", holding(jpeg_of(16320, 12240))), "(112, 112, 3)"),
    "long record": (long_record, "record 0: it has 536,870,920 bytes"),
    "many labels": (many_labels, "(112, 112, 3)"),
    "long property": (long_property, "property must begin with"),
}


def test_under_a_cap_on_memory(tmp_path):
    for name, (write, _) in CASES.items():
        write(tmp_path / name)
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    results = json.loads(result.stdout)
    assert {n: results[n] for n, (_, text) in CASES.items() if text not in results[n]} == {}
    assert results["photo"] == "(112, 112, 3)"  # Without a notice.
