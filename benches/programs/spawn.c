/* The floor for short tasks: spawn COUNT FOLDER starts /bin/echo COUNT times on each core in
   turn, each with its stdout in a new file. They get this program's environment. */
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv, char **variables) {
    if (argc != 3) return 2;
    long count = atol(argv[1]), cores = sysconf(_SC_NPROCESSORS_ONLN);
    int status, failed = 0;
    for (long core = 0; core < cores; core++) {
        if (fork()) continue;
        for (long task = core; task < count; task += cores) {
            char path[4096], *words[] = {"/bin/echo", "x", NULL};
            posix_spawn_file_actions_t actions;
            pid_t child;
            snprintf(path, sizeof path, "%s/%ld", argv[2], task);
            posix_spawn_file_actions_init(&actions);
            posix_spawn_file_actions_addopen(&actions, 1, path, O_WRONLY | O_CREAT, 0644);
            if (posix_spawn(&child, words[0], &actions, NULL, words, variables)) return 1;
            if (waitpid(child, &status, 0) < 0 || status) return 1;
            posix_spawn_file_actions_destroy(&actions);
        }
        return 0;
    }
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}
