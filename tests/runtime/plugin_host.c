/* Runs an exported library with two plug-ins that are linked in, and prints what each call returns. */

#include <math.h>
#include <stdio.h>

#include "net.h"
#include "nnjit_plugin.h"

extern const nnjit_plugin probe_info;
extern int live_states;

int main(void) {
    float x[] = {-3, 4, 0, 8, -1, 2, 12, 0}, y[8];
    const void *inputs[] = {x};
    void *outputs[] = {y};
    const int64_t shape[] = {2, 4};
    const char *names[] = NET_PLUGIN_NAMES;
    nnjit_plugin later = probe_info, other = probe_info;
    net_context *context = net_create(1);
    later.minor++;
    other.name = "probed";
    printf("%s %s\n", names[0], names[1]);
    puts(net_error_text(net_set_plugin(context, &later)));
    puts(net_error_text(net_set_plugin(context, &other)));
    puts(net_error_text(net_set_plugin(context, &probe_info)));
    puts(net_error_text(net_run(context, inputs, outputs)));
    if (net_set_plugin(context, &nnjit_plugin_info) || net_set_input_shape(context, 0, shape)) return 1;
    x[0] = NAN;
    puts(net_error_text(net_run(context, inputs, outputs)));
    puts(net_plugin_error(context));
    x[0] = -3;
    if (net_run(context, inputs, outputs) || net_plugin_error(context)) return 1;
    for (int i = 0; i < 8; i++) printf("%g ", (double)y[i]);
    printf("\n%d", live_states);
    net_destroy(context);
    printf(" %d\n", live_states);
    return 0;
}
