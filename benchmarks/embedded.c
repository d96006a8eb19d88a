/* embedded THREADS SECONDS INPUTS OUTPUTS
   Prints the monotonic clock at the first answer, the seconds of each later run, and the peak memory in bytes. */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static size_t bytes_of(const net_tensor *tensor) {
    size_t bytes = tensor->element_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= llabs(tensor->shape[axis]); /* A dynamic batch is 1. */
    return bytes;
}

static long peak_bytes(void) {
    char line[256];
    long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && !sscanf(line, "VmHWM: %ld", &kibibytes)) continue;
    return kibibytes * 1024;
}

int main(int argc, char **argv) {
    void *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];
    net_context *context = net_create(atoi(argv[1]));
    FILE *file = fopen(argv[3], "rb");
    for (int i = 0; i < NET_INPUT_COUNT; i++) {
        size_t bytes = bytes_of(net_input(i));
        if (!fread(inputs[i] = malloc(bytes), bytes, 1, file)) return 1;
    }
    for (int i = 0; i < NET_OUTPUT_COUNT; i++) outputs[i] = malloc(bytes_of(net_output(i)));
    if (net_run(context, (const void *const *)inputs, outputs)) return 1;
    printf("%.9f\n", now());

    file = fopen(argv[4], "wb");
    for (int i = 0; i < NET_OUTPUT_COUNT; i++) fwrite(outputs[i], bytes_of(net_output(i)), 1, file);
    for (double start = now(), end = start + atof(argv[2]); start < end; start = now()) {
        net_run(context, (const void *const *)inputs, outputs);
        printf("%.9f\n", now() - start);
    }
    printf("%ld\n", peak_bytes());
    return 0;
}
