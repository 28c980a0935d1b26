"""Prints the requirement for the CPU's MXNet if this Python has no MXNet, and else nothing."""

import importlib.metadata

from find_mxnet import installed_package


def has_mxnet() -> bool:
    """One that has lost its files counts too, since pip still takes them for its own."""
    records = (found.read_text("RECORD") or "" for found in importlib.metadata.distributions())
    return bool(installed_package()) or any("mxnet/libmxnet.so," in text for text in records)


if __name__ == "__main__" and not has_mxnet():
    print("mxnet==1.9.1")
