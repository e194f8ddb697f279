/* One command: check all that it may touch, walk its shape, and count the cycles. */
#include "machine.h"

/* The clock is a model. A command takes a fixed time to start, and then as long as its lanes or its bus need. */
enum { START_CYCLES = 200, LANES = 16, BUS_BYTES = 64 };

static const int64_t WIDTH[TYPES] = {[BOOL] = 1, [I8] = 1, [U8] = 1, [I16] = 2, [I32] = 4, [I64] = 8, [F32] = 4};

static int64_t arity(int64_t opcode) {
    switch (opcode) {
    case WHERE: return 3;
    case ADD: case SUB: case MUL: case DIV: case MAXIMUM: case MINIMUM: case LESS: case EQUAL: case AND: case OR:
    case DOT: case GATHER: case SCATTER: return 2;
    default: return 1;
    }
}

static bool folds(int64_t opcode) { return SUM <= opcode && opcode <= DOT; }

/* Whether the opcode goes along the depth of this view. */
static bool is_deep(int64_t opcode, int view) {
    return view == 0 ? opcode == SCATTER : folds(opcode) || (view == 1 && opcode == GATHER);
}

/* total += a * b, or false if that overflows. */
static bool advance(int64_t *total, int64_t a, int64_t b) {
    int64_t product;
    return !__builtin_mul_overflow(a, b, &product) && !__builtin_add_overflow(*total, product, total);
}

/* A cursor on the view's first element, once its lowest and highest bytes are known to lie in its region. */
static bool open_view(const Command *command, int number, int64_t rows, Cursor *cursor) {
    const View *view = &command->views[number];
    if (view->type < 0 || view->type >= TYPES) return fail("a view has an unknown type");
    *cursor = (Cursor){.type = view->type};
    int64_t depth = is_deep(command->opcode, number) ? command->depth : 1;
    if (depth == 0) return true; /* it has no elements, so it gets no address */

    int64_t width = WIDTH[view->type], first = view->offset;
    bool sane = advance(&first, view->per_row, rows), aligned = first % width == 0;
    int64_t low = first, high = first;
    for (int axis = 0; axis <= MOST_AXES; axis++) {
        int64_t size = axis < MOST_AXES ? command->shape[axis] : depth;
        int64_t stride = axis < MOST_AXES ? view->strides[axis] : view->step;
        sane = sane && advance(stride < 0 ? &low : &high, size - 1, stride);
        aligned = aligned && stride % width == 0;
    }
    if (!sane || !advance(&high, 1, width)) return fail("a view's addresses overflow");
    if (!aligned) return fail("a view is not aligned to its type");
    char *lowest = resolve(view->region, low, high);
    if (!lowest) return false;
    *cursor = (Cursor){lowest + (first - low), view->type, view->step};
    return true;
}

/* Move every cursor to the next point, as an odometer turns. False after the last. */
static bool next_point(const Command *command, int64_t point[], Cursor cursors[]) {
    for (int axis = MOST_AXES - 1; axis >= 0; axis--) {
        bool wraps = point[axis] + 1 == command->shape[axis];
        int64_t move = wraps ? -point[axis] : 1;
        point[axis] += move;
        for (int i = 0; i <= command->arity; i++)
            if (cursors[i].at) cursors[i].at += move * command->views[i].strides[axis];
        if (!wraps) return true;
    }
    return false;
}

static int64_t cycles_of(const Command *command, int64_t points) {
    int64_t terms = folds(command->opcode) ? command->depth : 1, bytes = 0;
    for (int i = 0; i <= command->arity; i++) bytes += points * (i ? terms : 1) * WIDTH[command->views[i].type];
    int64_t lanes = (points * terms + LANES - 1) / LANES, bus = (bytes + BUS_BYTES - 1) / BUS_BYTES;
    return START_CYCLES + (lanes > bus ? lanes : bus);
}

bool execute(Command command, int64_t rows, int64_t *cycles) {
    if (command.opcode < 0 || command.opcode >= OPCODES) return fail("the opcode is unknown");
    if (command.arity != arity(command.opcode)) return fail("the opcode takes another number of operands");
    bool empty = false;
    for (int axis = 0; axis <= MOST_AXES; axis++) {
        int64_t *size = axis < MOST_AXES ? &command.shape[axis] : &command.depth;
        if (*size == ROWS) *size = rows;
        if (*size < 0) return fail("a size is negative");
        empty |= *size == 0 && axis < MOST_AXES;
    }
    *cycles = START_CYCLES;
    if (empty) return true;

    Cursor cursors[MOST_VIEWS] = {0};
    for (int i = 0; i <= command.arity; i++)
        if (!open_view(&command, i, rows, &cursors[i])) return false;
    int64_t point[MOST_AXES] = {0}, points = 0;
    do {
        if (!compute(command.opcode, command.depth, cursors[0], cursors[1], cursors[2], cursors[3])) return false;
        points++;
    } while (next_point(&command, point, cursors));
    *cycles = cycles_of(&command, points);
    return true;
}
