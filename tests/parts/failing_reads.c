// Preloaded into an agent: reading a file named `flaky` fails while $FAIL_READS exists, and each
// failure adds a byte to that file.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

ssize_t pread64(int fd, void *buffer, size_t length, off64_t offset) {
    ssize_t (*real)(int, void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pread64");
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/flaky")) {
        int count = open(getenv("FAIL_READS"), O_WRONLY | O_APPEND);
        if (count >= 0 && write(count, "x", 1) == 1) {
            close(count);
            errno = EIO;
            return -1;
        }
    }
    return real(fd, buffer, length, offset);
}
