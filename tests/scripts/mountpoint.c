// Preloaded, this makes the folder in $MOUNTPOINT follow the rules of Mountpoint for Amazon S3,
// mounted with allow-overwrite and allow-delete. Other paths are left alone.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define MAX_FILES 4096

static enum { OTHER, WRITING, SYNCED } state[MAX_FILES];

static int fail(int code) {
    errno = code;
    return -1;
}

static int is_mounted(const char *path) {
    const char *root = getenv("MOUNTPOINT");
    return root && path && !strncmp(path, root, strlen(root));
}

static int is_written(int fd) { return fd >= 0 && fd < MAX_FILES && state[fd] != OTHER; }

// A file is written whole, by one writer, while nobody reads it.
int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    if (!is_mounted(path) || flags & O_DIRECTORY) return REAL(open64)(path, flags, mode);
    int writes = (flags & O_ACCMODE) != O_RDONLY;
    if (writes && !(flags & (O_TRUNC | O_EXCL)) && !access(path, F_OK)) return fail(EPERM);
    if (writes) flags = (flags & ~O_ACCMODE) | O_WRONLY;
    int fd = REAL(open64)(path, flags & ~O_TRUNC, mode);
    if (fd < 0) return fd;
    if (REAL(flock)(fd, (writes ? LOCK_EX : LOCK_SH) | LOCK_NB)) {
        close(fd);
        return fail(EPERM);
    }
    if (writes && fd < MAX_FILES && !REAL(ftruncate64)(fd, 0)) state[fd] = WRITING;
    return fd;
}
int open(const char *path, int flags, ...) __attribute__((alias("open64")));

int close(int fd) {
    if (is_written(fd)) state[fd] = OTHER;
    return REAL(close)(fd);
}

// Writes are sequential, and end with the first fsync.
ssize_t write(int fd, const void *data, size_t size) {
    static __typeof__(&write) real;
    struct stat file;
    if (is_written(fd) && state[fd] == SYNCED) return fail(EPERM);
    if (is_written(fd) && !fstat(fd, &file) && lseek(fd, 0, SEEK_CUR) != file.st_size)
        return fail(EINVAL);
    return (real = real ? real : REAL(write))(fd, data, size);
}

int fsync(int fd) {
    if (is_written(fd)) state[fd] = SYNCED;
    return REAL(fsync)(fd);
}

#define REFUSE(name, condition, code, parameters, ...) \
    int name parameters { return (condition) ? fail(code) : REAL(name)(__VA_ARGS__); }

REFUSE(ftruncate64, is_written(fd), EPERM, (int fd, off64_t size), fd, size)
REFUSE(flock, is_written(fd), ENOSYS, (int fd, int operation), fd, operation)
REFUSE(rename, is_mounted(a) || is_mounted(b), ENOSYS, (const char *a, const char *b), a, b)
REFUSE(link, is_mounted(b), EPERM, (const char *a, const char *b), a, b)
REFUSE(symlink, is_mounted(b), EPERM, (const char *a, const char *b), a, b)
REFUSE(chmod, is_mounted(path), EPERM, (const char *path, mode_t mode), path, mode)
