/* simulator CAPACITY: answer requests from stdin on stdout, until the host hangs up. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

static char reason[256];

bool fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return false;
}

static void receive(void *data, int64_t length) {
    if (fread(data, 1, (size_t)length, stdin) != (size_t)length) exit(EXIT_SUCCESS);
}

static void transmit(const void *data, int64_t length) {
    if (fwrite(data, 1, (size_t)length, stdout) != (size_t)length) exit(EXIT_SUCCESS);
}

static void answer(const void *data, int64_t length) {
    transmit(&(Reply){DONE, 0, length}, sizeof(Reply));
    transmit(data, length);
}

static void complain(int64_t status, int64_t command) {
    int64_t length = (int64_t)strlen(reason);
    transmit(&(Reply){status, command, length}, sizeof(Reply));
    transmit(reason, length);
}

static char *addressed(Request request) {
    int64_t stop;
    if (__builtin_add_overflow(request.offset, request.amount, &stop)) stop = INT64_MAX;
    return resolve(request.region, request.offset, stop);
}

static void upload(Request request) {
    char *bytes = addressed(request);
    if (bytes) {
        receive(bytes, request.amount);
        answer("", 0);
    } else { /* the data is on its way even so, and must not be taken for the next request */
        for (char byte; request.amount > 0; request.amount--) receive(&byte, 1);
        complain(REFUSED, 0);
    }
}

static void download(Request request) {
    char *bytes = addressed(request);
    bytes ? answer(bytes, request.amount) : complain(REFUSED, 0);
}

static void replay(Request request) {
    int64_t count = size_of(request.region) / (int64_t)sizeof(Command), done = 0;
    const Command *commands = (const Command *)resolve(request.region, 0, count * (int64_t)sizeof(Command));
    int64_t *cycles = calloc((size_t)count + 1, sizeof *cycles);
    if (!cycles) abort();
    while (done < count && execute(commands[done], request.amount, &cycles[done])) done++;
    if (!commands)
        complain(REFUSED, 0);
    else if (done < count)
        complain(FAULTED, done);
    else
        answer(cycles, count * (int64_t)sizeof *cycles);
    free(cycles);
}

int main(int count, char **arguments) {
    if (count != 2) return fputs("usage: simulator CAPACITY\n", stderr), EXIT_FAILURE;
    signal(SIGINT, SIG_IGN); /* Ctrl-C reaches the whole process group, but is meant for the host */
    capacity = strtoll(arguments[1], NULL, 10);
    transmit(&(int64_t){VERSION}, sizeof(int64_t));
    for (Request request;;) {
        fflush(stdout);
        receive(&request, sizeof request);
        switch (request.verb) {
        case ALLOCATE: allocate(request.region, request.amount) ? answer("", 0) : complain(REFUSED, 0); break;
        case FREE: release(request.region), answer("", 0); break;
        case UPLOAD: upload(request); break;
        case DOWNLOAD: download(request); break;
        case REPLAY: replay(request); break;
        default: fail("the request is unknown"), complain(REFUSED, 0);
        }
    }
}
