/* driver THREADS REQUESTS ANSWERS
   Serves a file of requests with the library `net`. All numbers in both files are int64.
   A request is 0 and each input's shape and elements, or 1 for a reset. Its answer is the result, and on success
   each output's shape and elements. With negative THREADS, the context lies in that many bytes of the driver's. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define FENCE 256
#define require(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static size_t bytes_of(const net_tensor *tensor, const int64_t *shape) {
    size_t bytes = tensor->element_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)shape[axis];
    return bytes;
}

static unsigned char *fenced(size_t bytes) {
    unsigned char *block = (unsigned char *)malloc(bytes + 2 * FENCE);
    require(block);
    memset(block, 0xA5, bytes + 2 * FENCE);
    return block + FENCE;
}

static void free_fenced(unsigned char *data, size_t bytes) {
    for (int i = 0; i < FENCE; i++) require(data[-1 - i] == 0xA5 && (data + bytes)[i] == 0xA5);
    free(data - FENCE);
}

static void serve(net_context *context, FILE *requests, FILE *answers) {
    void *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT] = {0};
    size_t sizes[NET_OUTPUT_COUNT];
    int64_t shape[NET_MAX_RANK], shapes[NET_OUTPUT_COUNT][NET_MAX_RANK], result = 0;
    for (int i = 0; i < NET_INPUT_COUNT; i++) {
        require(fread(shape, 8, (size_t)net_input(i)->rank, requests) == (size_t)net_input(i)->rank);
        size_t bytes = bytes_of(net_input(i), shape);
        require(fread(inputs[i] = malloc(bytes), 1, bytes, requests) == bytes);
        if (!result) result = net_set_input_shape(context, i, shape);
    }
    for (int i = 0; i < NET_OUTPUT_COUNT && !result; i++) {
        if (net_output(i)->is_sized_by_data) continue;
        result = net_output_shape(context, i, shapes[i]);
        if (!result) outputs[i] = fenced(sizes[i] = bytes_of(net_output(i), shapes[i]));
    }
    if (!result) result = net_run(context, (const void *const *)inputs, outputs);
    fwrite(&result, 8, 1, answers);
    for (int i = 0; i < NET_OUTPUT_COUNT; i++) {
        if (!result) {
            require(outputs[i] || net_output_shape(context, i, shapes[i]) == NET_OK);
            fwrite(shapes[i], 8, (size_t)net_output(i)->rank, answers);
            fwrite(outputs[i] ? outputs[i] : net_output_data(context, i), 1, bytes_of(net_output(i), shapes[i]), answers);
        }
        if (outputs[i]) free_fenced((unsigned char *)outputs[i], sizes[i]);
    }
    for (int i = 0; i < NET_INPUT_COUNT; i++) free(inputs[i]);
}

int main(int argc, char **argv) {
    require(argc == 4);
    int threads = atoi(argv[1]);
    unsigned char *memory = threads < 0 ? fenced((size_t)-threads) : NULL;
    net_context *context = memory ? net_create_in(memory, (size_t)-threads) : net_create(threads);
    FILE *requests = fopen(argv[2], "rb"), *answers = fopen(argv[3], "wb");
    require(requests && answers && !context == !net_is_supported());
    require(context && "unsupported processor");
    for (int64_t kind; fread(&kind, 8, 1, requests);) {
        if (kind) net_reset(context);
        else serve(context, requests, answers);
    }
    printf("%lu\n", (unsigned long)net_memory_used(context));
    net_destroy(context);
    if (memory) free_fenced(memory, (size_t)-threads);
    return fclose(answers);
}
