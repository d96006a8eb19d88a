
/* The plug-ins that the model calls. See nnjit_plugin.h. */
#define @{NAME}_PLUGIN_NAMES {@plugin_names}
struct nnjit_plugin;

/* Gives the context a plug-in, which it knows by its name. A run needs them all. The plug-in must last until the
   context is destroyed, which releases its states. */
int @{name}_set_plugin(@{name}_context *context, const struct nnjit_plugin *plugin);

/* Returns the plug-in's own message if the last run gave @{NAME}_PLUGIN_FAILED, and else NULL. */
const char *@{name}_plugin_error(const @{name}_context *context);
