"""Where this process runs: among which others that mpiexec started, and on which devices."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import mxnet as mx

import mxop_ext

# MPICH and Intel MPI set the first pair, and Open MPI the second.
_VARIABLES = (("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


class LaunchError(Exception):
    """The processes cannot reach each other, or their GPUs."""


@dataclass(frozen=True)
class Ranks:
    """This process's number, and how many there are."""

    mine: int = 0
    count: int = 1

    @classmethod
    def from_environment(cls) -> Ranks:
        """Asks the launcher's variables, so that a single process needs no mpi4py."""
        for rank, size in _VARIABLES:
            if rank in os.environ and size in os.environ:
                return cls(int(os.environ[rank]), int(os.environ[size]))
        return cls()

    def connect(self) -> Any:
        """Returns the communicator of all processes, or None if this is the only one."""
        if self.count == 1:
            return None
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # The latter if it finds no MPI library.
            raise LaunchError(
                f"several processes need mpi4py: run `pip install mpi4py` ({error})"
            ) from None
        # Under another MPI's launcher, each process would take itself for the only one.
        if MPI.COMM_WORLD.Get_size() != self.count:
            raise LaunchError(
                f"{self.count} processes were started, but mpi4py sees "
                f"{MPI.COMM_WORLD.Get_size()}: use the mpiexec of the MPI library that it loads"
            )
        return MPI.COMM_WORLD

    def devices(self, gpus: list[int]) -> list[mx.Context]:
        """Returns the CPU, or this process's share of those GPUs of its machine."""
        if not gpus:
            return [mx.cpu()]
        listed = f"--gpus {','.join(map(str, gpus))}"
        if not set(gpus) <= set(range(seen := mx.context.num_gpus())) or len(set(gpus)) < len(gpus):
            raise LaunchError(
                f"{listed} must name each GPU once, counted from 0, and MXNet sees {seen}. "
                "See docs/gpu.md"
            )
        if not mxop_ext.runtime_info().cuda:
            raise LaunchError(f"{listed} needs mxop_ext with CUDA kernels. See docs/gpu.md")
        if (world := self.connect()) is not None:
            machines = world.allgather(os.uname().nodename)
            here = [rank for rank, name in enumerate(machines) if name == machines[self.mine]]
            if len(gpus) % len(here):
                raise LaunchError(f"{len(here)} processes cannot share {listed} evenly")
            gpus = gpus[here.index(self.mine) :: len(here)]
        return [mx.gpu(number) for number in gpus]
