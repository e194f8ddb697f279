/* All that the host and the simulator agree on. wire.py is the host's copy.
 *
 * Every field is a 64-bit integer in the machine's own byte order. The simulator speaks first, with its VERSION.
 * After that the host sends a Request and the simulator answers with a Reply, strictly in turn.
 */
#pragma once
#include <stdint.h>

enum { VERSION = 1 };

enum {
    ALLOCATE, /* give `region`, a number that the host chooses, `amount` bytes of zeros */
    FREE,     /* take them back */
    UPLOAD,   /* `amount` bytes follow; write them at `offset` */
    DOWNLOAD, /* reply with the `amount` bytes at `offset` */
    REPLAY,   /* run the Commands that fill `region`, with `amount` rows; reply with the cycles of each */
};

typedef struct {
    int64_t verb, region, offset, amount;
} Request;

enum { DONE, REFUSED, FAULTED };

/* `length` bytes follow: the answer if it is DONE, and else the reason, as text. */
typedef struct {
    int64_t status;
    int64_t command; /* which one FAULTED */
    int64_t length;
} Reply;

enum { BOOL, I8, U8, I16, I32, I64, F32, TYPES };

enum {
    /* out = f(a, b, c) */
    CAST, ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, NEG, ABS, LESS, EQUAL, AND, OR, NOT, WHERE,
    EXP, LOG, SQRT, TANH, SIGMOID, ERF, SIN, COS, FLOOR, ROUND,
    /* out = f(a[0..depth), b[0..depth)) */
    SUM, MEAN, MAX, MIN, DOT,
    /* out = a[b], and out[b] = a, where b must lie in [0, depth) */
    GATHER, SCATTER,
    OPCODES
};

enum { MOST_AXES = 8, MOST_VIEWS = 4, ROWS = -1 };

/* Elements of one type in a region. Offsets and strides are in bytes. */
typedef struct {
    int64_t region, type, offset;
    int64_t per_row; /* added to the offset for each row of the run */
    int64_t step;    /* the stride along the depth */
    int64_t strides[MOST_AXES];
} View;

/* One opcode at every point of `shape`, in row-major order. An axis or a depth of ROWS takes the run's row count. */
typedef struct {
    int64_t opcode, depth, arity;
    int64_t shape[MOST_AXES];
    View views[MOST_VIEWS]; /* the result, then `arity` operands */
} Command;
