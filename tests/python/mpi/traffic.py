"""Counts what a rank hands to MPI. tools/measure_shards.py uses it too."""

SUMMARY = 3  # The float64 numbers that sum up a row.
NOTES_PER_PEER = 400  # The most bytes of row counts and the like, in a step.


class CountingComm:
    """Stands in for a communicator, and notes the size of every message that is sent."""

    def __init__(self, comm):
        self.array_bytes = self.note_bytes = 0
        self._comm = comm
        self.Irecv = comm.Irecv  # Any other call would go uncounted, so it is an error.

    def Isend(self, message, peer, tag):
        """Counts the message and sends it."""
        if bytes(message[:2]) == b'["' and bytes(message[-1:]) == b"]":
            self.note_bytes += len(message)
        else:
            self.array_bytes += len(message)
        return self._comm.Isend(message, peer, tag)
