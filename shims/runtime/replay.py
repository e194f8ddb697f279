"""The loop in which every thread walks a launch table."""

from time import CLOCK_MONOTONIC

from shims.vector import Ptr, routine
from shims.vector.threads import acquire, call_address, fetch_add, pause, release

ENTRY = 3
"""Words of the table for one launch: its function, its argument block and its number of chunks."""
FAILED, STATUS, CLOCK, STAMPS, COUNTERS = 0, 1, 2, 3, 8
"""Words of a run's board: 1 + the launch that failed, its status, two addresses for a timed run, and the counters."""
TIMESPEC = 16
SPINS = 10_000
NAP_MICROSECONDS = 20


@routine
def replay(thread: int, table: Ptr, launches: int, board: Ptr, threads: int, rows: int, usleep: int) -> None:
    """Each thread claims the chunks of its own share of a launch in order, then helps with the other shares.

    The barrier counts finished chunks, not threads, so a thread that is late or descheduled holds up nothing
    but a chunk that it has begun. The counters are a row for the finished chunks and a row for each share.

    In a timed run, a thread reads the clock when its part of a launch is done, into its own row of the stamps.
    """
    stride = launches + 8
    finished = board + COUNTERS
    clock, stamps = board[CLOCK], board[STAMPS] + thread * launches * TIMESPEC
    for launch in range(launches):
        entry = table + launch * ENTRY
        function, arguments, chunks = entry[0], entry[1], entry[2]
        done = 0
        for turn in range(threads):
            share = (thread + turn) % threads
            first, stop = (chunks * share + threads - 1) // threads, (chunks * (share + 1) + threads - 1) // threads
            claimed = finished + (1 + share) * stride + launch
            while first < stop and first + acquire(claimed) < stop:
                chunk = first + fetch_add(claimed, 1)
                if chunk < stop:
                    status = call_address(function, arguments, chunk, rows)
                    if status:
                        release(board + STATUS, status)
                        release(board + FAILED, launch + 1)
                    done += 1
        if done:
            if clock:
                call_address(clock, CLOCK_MONOTONIC, stamps + launch * TIMESPEC)
            fetch_add(finished + launch, done)
        spins = 0
        while acquire(finished + launch) < chunks:
            spins += 1
            if spins < SPINS:
                pause()
            else:
                call_address(usleep, NAP_MICROSECONDS)
        if acquire(board + FAILED) == launch + 1:
            return


def board_words(launches: int, threads: int) -> int:
    return COUNTERS + (1 + threads) * (launches + 8)
