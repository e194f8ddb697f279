/* What each opcode does at one point. Floats are f32 throughout; integers wrap around. */
#include <inttypes.h>
#include <math.h>

#include "machine.h"

static Cursor along(Cursor x, int64_t i) { return (Cursor){x.at + i * x.step, x.type, x.step}; }

/* Toward zero and saturating, with NaN as 0. */
static int64_t truncated(float x, int64_t type) {
    static const int64_t MOST[TYPES] = {
        [BOOL] = 1, [I8] = INT8_MAX, [U8] = UINT8_MAX, [I16] = INT16_MAX, [I32] = INT32_MAX, [I64] = INT64_MAX};
    int64_t most = MOST[type], least = type == U8 ? 0 : -most - 1;
    return isnan(x) ? 0 : x >= (float)most ? most : x <= (float)least ? least : (int64_t)x;
}

static int64_t integer(Cursor x) {
    switch (x.type) {
    case I8: return *(int8_t *)x.at;
    case I16: return *(int16_t *)x.at;
    case I32: return *(int32_t *)x.at;
    case I64: return *(int64_t *)x.at;
    case F32: return truncated(*(float *)x.at, I64);
    default: return *(uint8_t *)x.at;
    }
}

static float real(Cursor x) { return x.type == F32 ? *(float *)x.at : (float)integer(x); }

static void set_integer(Cursor out, int64_t x) {
    switch (out.type) {
    case BOOL: *(uint8_t *)out.at = x != 0; break;
    case I16: *(int16_t *)out.at = (int16_t)x; break;
    case I32: *(int32_t *)out.at = (int32_t)x; break;
    case I64: *(int64_t *)out.at = x; break;
    case F32: *(float *)out.at = (float)x; break;
    default: *(uint8_t *)out.at = (uint8_t)x;
    }
}

static void set_real(Cursor out, float x) {
    if (out.type == F32)
        *(float *)out.at = x;
    else
        set_integer(out, out.type == BOOL ? x != 0 : truncated(x, out.type));
}

static void cast(Cursor out, Cursor x) {
    if (x.type == F32)
        set_real(out, real(x));
    else
        set_integer(out, integer(x));
}

/* Functions are taken in double, and rounded once. */
static float on_reals(int64_t opcode, float a, float b) {
    switch (opcode) {
    case ADD: case SUM: case MEAN: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case MAXIMUM: case MAX: return a > b || isnan(a) ? a : b;
    case MINIMUM: case MIN: return a < b || isnan(a) ? a : b;
    case NEG: return -a;
    case ABS: return fabsf(a);
    case LESS: return a < b;
    case EQUAL: return a == b;
    case EXP: return (float)exp(a);
    case LOG: return (float)log(a);
    case SQRT: return (float)sqrt(a);
    case TANH: return (float)tanh(a);
    case SIGMOID: return (float)(1 / (1 + exp(-a)));
    case ERF: return (float)erf(a);
    case SIN: return (float)sin(a);
    case COS: return (float)cos(a);
    case FLOOR: return floorf(a);
    case ROUND: return rintf(a);
    default: return NAN;
    }
}

static int64_t on_integers(int64_t opcode, int64_t a, int64_t b) {
    switch (opcode) {
    case ADD: case SUM: return (int64_t)((uint64_t)a + (uint64_t)b);
    case SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case DIV: return b == 0 || b == -1 ? on_integers(MUL, a, b) : a / b;
    case MAXIMUM: case MAX: return a > b ? a : b;
    case MINIMUM: case MIN: return a < b ? a : b;
    case NEG: return on_integers(SUB, 0, a);
    case ABS: return a < 0 ? on_integers(SUB, 0, a) : a;
    case LESS: return a < b;
    case EQUAL: return a == b;
    case AND: return a & b;
    case OR: return a | b;
    case NOT: return ~a;
    default: return 0;
    }
}

static void map(int64_t opcode, Cursor out, Cursor a, Cursor b) {
    if (a.type == F32)
        set_real(out, on_reals(opcode, real(a), real(b)));
    else if (a.type == BOOL && opcode == NOT)
        set_integer(out, !integer(a));
    else
        set_integer(out, on_integers(opcode, integer(a), integer(b)));
}

static void fold(int64_t opcode, int64_t depth, Cursor out, Cursor x) {
    if (x.type == F32) {
        float total = depth ? real(x) : 0;
        for (int64_t i = 1; i < depth; i++) total = on_reals(opcode, total, real(along(x, i)));
        set_real(out, opcode == MEAN ? total / (float)depth : total);
    } else {
        int64_t total = depth ? integer(x) : 0;
        for (int64_t i = 1; i < depth; i++) total = on_integers(opcode, total, integer(along(x, i)));
        set_integer(out, total);
    }
}

static float dot(int64_t depth, Cursor a, Cursor b) {
    float total = 0;
    for (int64_t i = 0; i < depth; i++) total += real(along(a, i)) * real(along(b, i));
    return total;
}

static bool indexed(int64_t opcode, int64_t depth, Cursor out, Cursor x, int64_t index) {
    if (index < 0 || index >= depth)
        return fail("the index %" PRId64 " is out of range; it must be at least 0 and below %" PRId64, index, depth);
    if (opcode == GATHER)
        cast(out, along(x, index));
    else
        cast(along(out, index), x);
    return true;
}

bool compute(int64_t opcode, int64_t depth, Cursor out, Cursor a, Cursor b, Cursor c) {
    switch (opcode) {
    case GATHER: case SCATTER: return indexed(opcode, depth, out, a, integer(b));
    case SUM: case MEAN: case MAX: case MIN: fold(opcode, depth, out, a); break;
    case DOT: set_real(out, dot(depth, a, b)); break;
    case CAST: cast(out, a); break;
    case WHERE: cast(out, integer(a) ? b : c); break;
    default: map(opcode, out, a, b.at ? b : a);
    }
    return true;
}
