/* The simulator's parts. A function that returns bool has called `fail` when it returns false. */
#pragma once
#include <stdbool.h>

#include "wire.h"

/* main.c */
bool fail(const char *format, ...);

/* memory.c */
extern int64_t capacity;
bool allocate(int64_t region, int64_t size);
void release(int64_t region);
int64_t size_of(int64_t region);
/* The only way to an address: NULL, after a `fail`, unless bytes [start, stop) all lie in the region. */
char *resolve(int64_t region, int64_t start, int64_t stop);

/* kernels.c */
typedef struct {
    char *at;
    int64_t type, step;
} Cursor;
bool compute(int64_t opcode, int64_t depth, Cursor out, Cursor a, Cursor b, Cursor c);

/* sequencer.c */
bool execute(Command command, int64_t rows, int64_t *cycles);
