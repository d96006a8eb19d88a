/* A plug-in that shows what it is given. Macros spoil it. */

#include <stdio.h>
#include <stdlib.h>

#include "nnjit_plugin.h"

#ifndef MAJOR
#define MAJOR NNJIT_PLUGIN_MAJOR
#endif
#ifndef MINOR
#define MINOR NNJIT_PLUGIN_MINOR
#endif
#ifndef NAME
#define NAME "probe"
#endif
#ifndef RUN
#define RUN run
#endif

int live_states;
int (*on_run)(void), answer = -1;
char seen[1024];
volatile float minus_one = -1; /* A product shows whether subnormals are kept. */

static void show(const nnjit_node *node) {
    char *end = seen + sprintf(seen, "%s", node->op);
    for (int64_t i = 0; i < node->attribute_count; i++) {
        const nnjit_tensor *value = &node->attributes[i].value;
        int64_t size = 1;
        for (int64_t axis = 0; axis < value->rank; axis++) size *= value->shape[axis];
        end += sprintf(end, " %s/%d=", node->attributes[i].name, (int)value->rank);
        if (value->type == NNJIT_TEXT) end += sprintf(end, "%s", (char *)value->data);
        for (int64_t j = 0; j < size; j++) {
            if (value->type == NNJIT_INT64) end += sprintf(end, "%d,", (int)((int64_t *)value->data)[j]);
            if (value->type == NNJIT_FLOAT64) end += sprintf(end, "%g,", ((double *)value->data)[j]);
        }
    }
}

static const char *supports(const nnjit_node *node) {
    show(node);
    return strcmp(node->op, "neg") ? seen : NULL;
}

/* Twice(x) repeats a vector. Any other operator negates its input. */
static const char *infer(const nnjit_node *node) {
    nnjit_tensor *y = node->outputs;
    if (!strcmp(node->op, "Untyped")) return NULL;
    y->type = node->inputs->type;
    y->rank = node->inputs->rank;
    memcpy(y->shape, node->inputs->shape, (size_t)y->rank * sizeof *y->shape);
    if (!strcmp(node->op, "Twice")) y->shape[0] = y->shape[0] < 0 ? NNJIT_UNKNOWN_SIZE : 2 * y->shape[0];
    return NULL;
}

const char *run(const nnjit_node *node, void **state) {
    const float *x = node->inputs->data;
    float *y = node->outputs->data;
    int64_t size = 1;
    for (int64_t axis = 0; axis < node->inputs->rank; axis++) size *= node->inputs->shape[axis];
    if (!*state) {
        *state = malloc(1);
        live_states++;
    }
    if (on_run) answer = on_run();
    show(node);
    for (int64_t i = 0; i < size; i++) {
        if (x[i] != x[i]) return "that is no number";
        if (strcmp(node->op, "Twice")) y[i] = x[i] * minus_one;
        else y[i] = y[size + i] = x[i];
    }
    return NULL;
}

static void release(void *state) {
    free(state);
    live_states--;
}

const nnjit_plugin nnjit_plugin_info = {MAJOR, MINOR, NAME, supports, infer, RUN, release};
