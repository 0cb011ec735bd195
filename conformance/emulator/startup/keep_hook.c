/* Preloaded into the programs of `mindspeed-verify emulate`. Launch scripts often replace PYTHONPATH, so just before
 * each Python starts, this puts the folder of the emulator's sitecustomize back in front. Other programs are left alone.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern void Py_Initialize(void) __attribute__((weak));

__attribute__((constructor)) static void keep_hook_first(void) {
    if (!Py_Initialize) return;
    const char *hook = getenv("MINDSPEED_EMULATOR_HOOK"), *path = getenv("PYTHONPATH");
    if (!hook) return;
    if (!path) path = "";
    size_t first = strcspn(path, ":");
    if (first == strlen(hook) && !strncmp(path, hook, first)) return;
    char *joined;
    if (asprintf(&joined, "%s%s%s", hook, *path ? ":" : "", path) < 0) return;
    setenv("PYTHONPATH", joined, 1);
    free(joined);
}
