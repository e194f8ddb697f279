/* Device memory: numbered regions, within a capacity. */
#include <inttypes.h>
#include <stdlib.h>

#include "machine.h"

typedef struct Region {
    struct Region *next;
    int64_t number, size;
    _Alignas(8) char bytes[];
} Region;

int64_t capacity;
static int64_t used;
static Region *regions;

static Region **find(int64_t number) {
    Region **link = &regions;
    while (*link && (*link)->number != number) link = &(*link)->next;
    return link;
}

bool allocate(int64_t number, int64_t size) {
    release(number);
    Region *region = 0 <= size && size <= capacity - used ? calloc(1, sizeof(Region) + (size_t)size) : NULL;
    if (!region)
        return fail("out of memory: %" PRId64 " bytes are wanted, with %" PRId64 " of %" PRId64 " in use", size, used,
                    capacity);
    region->next = regions, region->number = number, region->size = size;
    regions = region;
    used += size;
    return true;
}

void release(int64_t number) {
    Region **link = find(number), *region = *link;
    if (!region) return;
    *link = region->next;
    used -= region->size;
    free(region);
}

int64_t size_of(int64_t number) {
    Region *region = *find(number);
    return region ? region->size : 0;
}

char *resolve(int64_t number, int64_t start, int64_t stop) {
    Region *region = *find(number);
    if (!region)
        fail("region %" PRId64 " is not allocated", number);
    else if (start < 0 || stop < start || stop > region->size)
        fail("bytes %" PRId64 " to %" PRId64 " lie outside a region of %" PRId64, start, stop, region->size);
    else
        return region->bytes + start;
    return NULL;
}
