/* A native plug-in with both roles: a backend for float32 ReLUs, and the custom operator Smooth.

   cc -O2 -shared -fPIC -I"$(python -c 'import nnjit; print(*nnjit.__path__)')/include" native_plugin.c -o libexample.so

   nnjit.load("model.onnx", ["./libexample.so", "cpu"], custom_ops={"Smooth": "./libexample.so"}) */

#include <stdlib.h>

#include "nnjit_plugin.h"

static int64_t size_of(const nnjit_tensor *tensor) {
    int64_t size = 1;
    for (int64_t axis = 0; axis < tensor->rank; axis++) size *= tensor->shape[axis];
    return size;
}

/* A ReLU is the maximum of a tensor and a constant scalar. */
static const char *supports(const nnjit_node *node) {
    if (strcmp(node->op, "max") || node->input_count != 2) return "only maxima";
    if (node->inputs[0].type != NNJIT_FLOAT32) return "only float32";
    if (!node->inputs[1].is_constant || node->inputs[1].rank) return "only with a constant scalar";
    return NULL;
}

static const char *run_maximum(const nnjit_node *node) {
    const float *x = node->inputs[0].data, least = *(const float *)node->inputs[1].data;
    float *y = node->outputs[0].data;
    for (int64_t i = 0, size = size_of(&node->outputs[0]); i < size; i++) y[i] = x[i] < least ? least : x[i];
    return NULL;
}

/* Smooth(x) filters the last axis with a triangle of 2 * radius + 1 taps, and takes zeros beyond its ends. */
static const char *infer(const nnjit_node *node) {
    const nnjit_tensor *x = node->inputs, *radius = nnjit_find_attribute(node, "radius");
    if (strcmp(node->op, "Smooth") || node->input_count != 1 || node->output_count != 1) return "only y = Smooth(x)";
    if (x->type != NNJIT_FLOAT32 || !x->rank) return "x must be float32, with at least one axis";
    if (!radius || radius->type != NNJIT_INT64 || radius->rank || *(const uint64_t *)radius->data > 1000)
        return "radius must be an integer from 0 to 1000";
    node->outputs[0].type = x->type;
    node->outputs[0].rank = x->rank;
    memcpy(node->outputs[0].shape, x->shape, (size_t)x->rank * sizeof *x->shape);
    return NULL;
}

static const char *run_smooth(const nnjit_node *node, void **state) {
    const nnjit_tensor *input = node->inputs;
    const int64_t radius = *(const int64_t *)nnjit_find_attribute(node, "radius")->data;
    const int64_t size = size_of(input), width = input->shape[input->rank - 1];
    const float *x = input->data;
    float *y = node->outputs[0].data, *taps = *state;
    if (!taps) { /* The first run computes the filter, and later ones find it in the state. */
        if (!(*state = taps = malloc((size_t)(radius + 1) * sizeof *taps))) return "out of memory";
        for (int64_t d = 0; d <= radius; d++) taps[d] = (float)(radius + 1 - d) / (float)((radius + 1) * (radius + 1));
    }
    for (int64_t i = 0; i < size; i++) {
        y[i] = 0;
        for (int64_t d = -radius; d <= radius; d++)
            if (0 <= i % width + d && i % width + d < width) y[i] += taps[llabs(d)] * x[i + d];
    }
    return NULL;
}

static const char *run(const nnjit_node *node, void **state) {
    return strcmp(node->op, "Smooth") ? run_maximum(node) : run_smooth(node, state);
}

const nnjit_plugin nnjit_plugin_info = {
    .major = NNJIT_PLUGIN_MAJOR,
    .minor = NNJIT_PLUGIN_MINOR,
    .name = "example",
    .supports = supports,
    .infer = infer,
    .run = run,
    .release = free,
};
