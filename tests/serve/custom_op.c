/* A library with one op, test.Halve, on float tensors. It finds the runtime's functions by their fixed places. */
#include <stddef.h>
#include <stdint.h>

enum { NEW_DOMAIN = 26, ADD_OP = 27, ADD_DOMAIN = 28, DATA = 51, RANK = 61, DIMS = 62, COUNT = 64, SHAPE_OF = 65 };
enum { INPUT = 90, OUTPUT = 91, RELEASE_SHAPE = 99 };

static void *const *api;
#define CALL(place, types, ...) ((void *(*)types)api[place])(__VA_ARGS__)

static void compute(void *kernel, void *context) {
    void *input, *output, *shape;
    size_t rank, count;
    int64_t dims[64];
    float *x, *y;
    CALL(INPUT, (void *, size_t, void **), context, 0, &input);
    CALL(SHAPE_OF, (void *, void **), input, &shape);
    CALL(RANK, (void *, size_t *), shape, &rank);
    CALL(DIMS, (void *, int64_t *, size_t), shape, dims, rank);
    CALL(COUNT, (void *, size_t *), shape, &count);
    CALL(RELEASE_SHAPE, (void *), shape);
    CALL(OUTPUT, (void *, size_t, int64_t *, size_t, void **), context, 0, dims, rank, &output);
    CALL(DATA, (void *, float **), input, &x);
    CALL(DATA, (void *, float **), output, &y);
    for (size_t i = 0; i < count; i++)
        y[i] = x[i] / 2;
}

static void *null(void) { return NULL; }
static size_t one(void) { return 1; } /* One input, one output, and the number of the type float. */
static const char *name(void) { return "Halve"; }

static struct {
    uint32_t version;
    void *functions[40];
} op = {13, {name, name, null, one, one, one, one, compute, null, null, null, null}}; /* Any pointer will do for the kernel. */

void *RegisterCustomOps(void *options, void *const *(*const *base)(uint32_t)) {
    void *domain;
    api = base[0](1);
    CALL(NEW_DOMAIN, (const char *, void **), "test", &domain);
    CALL(ADD_OP, (void *, void *), domain, &op);
    return CALL(ADD_DOMAIN, (void *, void *), options, domain);
}
