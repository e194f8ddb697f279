"""The loops in which threads find a run and walk its launch table.

Each run has a *board*. The pool has one *desk*, where a caller lays its board for the workers.
"""

from time import CLOCK_MONOTONIC

from shims.vector import I64, Ptr, pointer, routine
from shims.vector.threads import acquire, call_address, fetch_add, pause, release

ENTRY = 3
"""Words of the table for one launch: its function, its argument block and its number of chunks."""
TABLE, LAUNCHES, THREADS, ROWS, CLOCK, STAMPS, FAILED, STATUS, ENDED = range(9)
"""Words of a board: the run, two addresses if it is timed, 1 + the launch that failed and its status, and a flag."""
COUNTERS = 16
DOOR, BOARD, CALLERS, USLEEP, YIELD, DESK_WORDS = range(6)
"""Words of the desk. The door counts the workers that are at a board, and in `TURN`s its openings and closings."""
TURN = 1 << 16
TIMESPEC = 16
SPINS, YIELDS = 1000, 1000
"""How often a thread that waits pauses, and then offers its core to others, before it sleeps."""
NAP_MICROSECONDS = 20


@routine
def replay(thread: int, desk: Ptr, address: int) -> None:
    """Thread 0 brings the address of a board. If another caller has the desk, it works alone."""
    if thread:
        serve(thread, desk)
        return
    board = pointer(address, I64)
    calls = board[THREADS] > 1
    helped = calls and fetch_add(desk + CALLERS, 1) == 0
    if helped:
        release(desk + BOARD, address)
        fetch_add(desk + DOOR, TURN)
    elif calls:
        fetch_add(desk + CALLERS, -1)
    walk(0, board, desk)
    if helped:
        fetch_add(desk + DOOR, TURN)
        fetch_add(desk + CALLERS, -1)
    release(board + ENDED, 1)


@routine
def serve(thread: int, desk: Ptr) -> None:
    """Join each run while its door is open, until none has come for a while."""
    seen, waited = 0, 0
    while waited < SPINS + YIELDS:
        turn = acquire(desk + DOOR) // TURN
        if turn & 1 and turn != seen:
            seen = fetch_add(desk + DOOR, 1) // TURN
            board = pointer(acquire(desk + BOARD), I64)
            if seen & 1 and thread < board[THREADS]:
                walk(thread, board, desk)
                waited = 0
            fetch_add(desk + DOOR, -1)
        waited = wait(waited, desk)


@routine
def wait(waited: int, desk: Ptr) -> int:
    if waited < SPINS:
        pause()
    elif waited < SPINS + YIELDS:
        call_address(desk[YIELD])
    else:
        call_address(desk[USLEEP], NAP_MICROSECONDS)
    return waited + 1


@routine
def walk(thread: int, board: Ptr, desk: Ptr) -> None:
    """Each thread claims the chunks of its own share of a launch in order, then helps with the other shares.

    The barrier counts finished chunks, not threads, so a thread that is late or descheduled holds up nothing
    but a chunk that it has begun. The counters are a row for the finished chunks and a row for each share.

    In a timed run, a thread reads the clock when its part of a launch is done, into its own row of the stamps.
    """
    table, launches, threads, rows = pointer(board[TABLE], I64), board[LAUNCHES], board[THREADS], board[ROWS]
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
        waited = 0
        while acquire(finished + launch) < chunks:
            waited = wait(waited, desk)
        if acquire(board + FAILED) == launch + 1:
            return


def board_words(launches: int, threads: int) -> int:
    return COUNTERS + (1 + threads) * (launches + 8)
