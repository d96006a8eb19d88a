/* The interface of nnjit's native plug-ins: backends and custom operators. C99 and C++, for 64-bit systems. */

#ifndef NNJIT_PLUGIN_H
#define NNJIT_PLUGIN_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A plug-in loads if it has nnjit's major number and no greater minor. */
#define NNJIT_PLUGIN_MAJOR 1
#define NNJIT_PLUGIN_MINOR 0

#define NNJIT_MAX_RANK 32
#define NNJIT_UNKNOWN_SIZE (-1)

/* Element types, numbered as in ONNX. Only an attribute is text: UTF-8 with a zero after its shape[0] bytes. */
enum {
    NNJIT_FLOAT32 = 1, NNJIT_UINT8 = 2, NNJIT_INT8 = 3, NNJIT_UINT16 = 4, NNJIT_INT16 = 5, NNJIT_INT32 = 6,
    NNJIT_INT64 = 7, NNJIT_TEXT = 8, NNJIT_BOOL = 9, NNJIT_FLOAT16 = 10, NNJIT_FLOAT64 = 11, NNJIT_UINT32 = 12,
    NNJIT_UINT64 = 13, NNJIT_BFLOAT16 = 16
};

/* Dense elements in row-major order, in the host's memory, aligned to their own size.

   In `supports` and `infer`, a dynamic dimension is a negative number, and equal numbers are equal sizes.
   `data` is NULL there, except for attributes and for constants of up to 1,024 elements. */
typedef struct nnjit_tensor {
    int64_t type;
    int64_t rank;
    int64_t *shape;
    void *data;
    int64_t is_constant; /* Its content is the same in every run. */
} nnjit_tensor;

/* Integers come as int64 and other numbers as float64, with rank 0 for one and more for lists. */
typedef struct nnjit_attribute {
    const char *name;
    nnjit_tensor value;
} nnjit_attribute;

/* It and all that it points to last only for the call. */
typedef struct nnjit_node {
    const char *op;
    int64_t input_count;
    const nnjit_tensor *inputs;
    int64_t output_count;
    nnjit_tensor *outputs;
    int64_t attribute_count;
    const nnjit_attribute *attributes;
} nnjit_node;

/* A function returns NULL for success, and otherwise a message, which must outlast the call. None may throw. */
typedef struct nnjit_plugin {
    int32_t major, minor; /* NNJIT_PLUGIN_MAJOR and NNJIT_PLUGIN_MINOR */
    const char *name;

    /* For a backend. Accepts a node, or returns the reason for refusing it. */
    const char *(*supports)(const nnjit_node *node);

    /* For a custom operator. Sets each output's type, rank and shape, which has room for NNJIT_MAX_RANK sizes.
       A dynamic dimension may be copied, but not computed with. Give NNJIT_UNKNOWN_SIZE for a size that follows
       from one: the function is then called with actual sizes, and the model is compiled for each. */
    const char *(*infer)(const nnjit_node *node);

    /* Fills the outputs, and writes to no input. `*state` is NULL in a node's first run, and keeps what is
       stored there, such as packed weights. Shapes may differ between runs. Threads may call this at once, but
       never with the same state: each concurrent caller has its own. */
    const char *(*run)(const nnjit_node *node, void **state);

    /* Optional. Frees a state that is not NULL. */
    void (*release)(void *state);
} nnjit_plugin;

/* The one symbol that a plug-in defines. To link several into one program, rename it with -D. */
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
extern const nnjit_plugin nnjit_plugin_info;

/* Returns an attribute's value, or NULL if the node has none of that name. */
static inline const nnjit_tensor *nnjit_find_attribute(const nnjit_node *node, const char *name) {
    for (int64_t i = 0; i < node->attribute_count; i++)
        if (!strcmp(node->attributes[i].name, name)) return &node->attributes[i].value;
    return NULL;
}

#ifdef __cplusplus
}
#endif

#endif
