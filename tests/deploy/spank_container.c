/* Stands in for Pyxis, in the one respect that matters here: from the same SPANK hook, it moves
 * a task into a mount namespace that lacks the host's directory HIDDEN. */
#define _GNU_SOURCE
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>

const char plugin_name[] = "container";
const char plugin_type[] = "spank";
const unsigned int plugin_version = SLURM_VERSION;

int spank_getenv(void *spank, const char *name, char *value, int size);

int slurm_spank_task_init(void *spank, int argc, char **argv)
{
    char hidden[4096];

    if (spank_getenv(spank, "HIDDEN", hidden, sizeof hidden))
        return 0;
    return -(unshare(CLONE_NEWNS) || mount("tmpfs", hidden, "tmpfs", 0, NULL));
}
