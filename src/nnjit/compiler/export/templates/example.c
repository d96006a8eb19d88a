/* Runs the network once, and prints the start of each output. Each argument is a file with an input's raw
   elements; the other inputs are zeros. */

#include <stdio.h>
#include <stdlib.h>

#include "@{name}.h"

static const int64_t shapes[][@{NAME}_MAX_RANK] = {@example_shapes};

static void check(int result) {
    if (result != @{NAME}_OK) {
        fprintf(stderr, "error: %s\n", @{name}_error_text(result));
        exit(1);
    }
}

static size_t count(const @{name}_tensor *tensor, const int64_t *shape) {
    size_t elements = 1;
    for (int axis = 0; axis < tensor->rank; axis++) elements *= (size_t)shape[axis];
    return elements;
}

static void print(const @{name}_tensor *tensor, const void *data, size_t elements) {
    printf("%s, %lu elements:", tensor->name, (unsigned long)elements);
    for (size_t i = 0; i < elements && i < 12; i++) {
        if (tensor->type == @{NAME}_FLOAT32) printf(" %g", (double)((const float *)data)[i]);
        if (tensor->type == @{NAME}_INT8) printf(" %d", ((const int8_t *)data)[i]);
        if (tensor->type == @{NAME}_UINT8) printf(" %d", ((const uint8_t *)data)[i]);
        if (tensor->type == @{NAME}_INT32) printf(" %ld", (long)((const int32_t *)data)[i]);
        if (tensor->type == @{NAME}_INT64) printf(" %ld", (long)((const int64_t *)data)[i]);
    }
    printf("\n");
}

int main(int argc, char **argv) {
    void *inputs[@{NAME}_INPUT_COUNT + 1] = {0}, *outputs[@{NAME}_OUTPUT_COUNT + 1] = {0};
    int64_t shape[@{NAME}_OUTPUT_COUNT + 1][@{NAME}_MAX_RANK];
    @{name}_context *context = @{name}_create(0);
    if (!context) {
        fputs(@{name}_is_supported() ? "error: out of memory\n" : "error: unsupported processor\n", stderr);
        return 1;
    }
    for (int i = 0; i < @{NAME}_INPUT_COUNT; i++) {
        size_t elements = count(@{name}_input(i), shapes[i]), size = @{name}_input(i)->element_bytes;
        check(@{name}_set_input_shape(context, i, shapes[i]));
        inputs[i] = calloc(elements, size);
        if (i + 1 < argc) {
            FILE *file = fopen(argv[i + 1], "rb");
            if (!file || !inputs[i] || fread(inputs[i], size, elements, file) != elements) {
                fprintf(stderr, "error: cannot read %lu elements from %s\n", (unsigned long)elements, argv[i + 1]);
                return 1;
            }
            fclose(file);
        }
    }
    for (int i = 0; i < @{NAME}_OUTPUT_COUNT; i++) {
        if (@{name}_output(i)->is_sized_by_data) continue;
        check(@{name}_output_shape(context, i, shape[i]));
        outputs[i] = calloc(count(@{name}_output(i), shape[i]), @{name}_output(i)->element_bytes);
    }

    check(@{name}_run(context, (const void *const *)inputs, outputs));

    for (int i = 0; i < @{NAME}_OUTPUT_COUNT; i++) {
        if (@{name}_output(i)->is_sized_by_data) check(@{name}_output_shape(context, i, shape[i]));
        print(@{name}_output(i), @{name}_output_data(context, i), count(@{name}_output(i), shape[i]));
        free(outputs[i]);
    }
    for (int i = 0; i < @{NAME}_INPUT_COUNT; i++) free(inputs[i]);
    @{name}_destroy(context);
    return 0;
}
