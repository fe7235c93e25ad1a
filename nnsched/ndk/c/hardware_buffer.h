/* A stand-in for Android's AHardwareBuffer, which Linux lacks: blobs only, over shared memory.
 * The functions that return an int give 0 or a negated errno. */
#ifndef NNSCHED_HARDWARE_BUFFER_H
#define NNSCHED_HARDWARE_BUFFER_H

#include <errno.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { AHARDWAREBUFFER_FORMAT_BLOB = 0x21 };

/* These are kept for `describe`, and limit nothing. */
enum {
    AHARDWAREBUFFER_USAGE_CPU_READ_RARELY = 2,
    AHARDWAREBUFFER_USAGE_CPU_READ_OFTEN = 3,
    AHARDWAREBUFFER_USAGE_CPU_WRITE_RARELY = 2 << 4,
    AHARDWAREBUFFER_USAGE_CPU_WRITE_OFTEN = 3 << 4,
    AHARDWAREBUFFER_USAGE_GPU_DATA_BUFFER = 1 << 24,
};

/* A blob has `width` bytes. Its height and its layers are 1. */
typedef struct AHardwareBuffer_Desc {
    uint32_t width, height, layers, format;
    uint64_t usage;
    uint32_t stride, rfu0;
    uint64_t rfu1;
} AHardwareBuffer_Desc;

typedef struct ARect ARect;

/* The library reads the first four fields. */
typedef struct AHardwareBuffer {
    volatile uint32_t magic;
    uint32_t version;
    int32_t fd;
    uint32_t size;
    int references;
    void* data;
    AHardwareBuffer_Desc desc;
} AHardwareBuffer;

static inline int AHardwareBuffer_isSupported(const AHardwareBuffer_Desc* desc) {
    return desc && desc->format == AHARDWAREBUFFER_FORMAT_BLOB && desc->width && desc->height == 1 &&
           desc->layers == 1;
}

static inline int AHardwareBuffer_allocate(const AHardwareBuffer_Desc* desc, AHardwareBuffer** result) {
    if (!result || !AHardwareBuffer_isSupported(desc)) return -EINVAL;
    AHardwareBuffer* buffer = (AHardwareBuffer*)malloc(sizeof *buffer);
    int fd = buffer ? (int)syscall(SYS_memfd_create, "AHardwareBuffer", 1 /* MFD_CLOEXEC */) : -1;
    void* data = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, desc->width) == 0) {
        data = mmap(NULL, desc->width, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    if (data == MAP_FAILED) {
        int error = errno;
        if (fd >= 0) close(fd);
        free(buffer);
        return -error;
    }
    buffer->magic = 0x42574841; /* "AHWB" */
    buffer->version = 1;
    buffer->fd = fd;
    buffer->size = desc->width;
    buffer->references = 1;
    buffer->data = data;
    buffer->desc = *desc;
    buffer->desc.stride = desc->width;
    *result = buffer;
    return 0;
}

static inline void AHardwareBuffer_acquire(AHardwareBuffer* buffer) {
    __atomic_add_fetch(&buffer->references, 1, __ATOMIC_RELAXED);
}

static inline void AHardwareBuffer_release(AHardwareBuffer* buffer) {
    if (__atomic_sub_fetch(&buffer->references, 1, __ATOMIC_ACQ_REL)) return;
    buffer->magic = 0;
    munmap(buffer->data, buffer->size);
    close(buffer->fd);
    free(buffer);
}

static inline void AHardwareBuffer_describe(const AHardwareBuffer* buffer, AHardwareBuffer_Desc* desc) {
    *desc = buffer->desc;
}

/* Waits for `fence` and closes it, unless it is negative. */
static inline int AHardwareBuffer_lock(AHardwareBuffer* buffer, uint64_t usage, int32_t fence,
                                       const ARect* rect, void** address) {
    (void)usage, (void)rect;
    if (!buffer || !address) return -EINVAL;
    if (fence >= 0) {
        struct pollfd watched = {fence, POLLIN, 0};
        int ready;
        while ((ready = poll(&watched, 1, -1)) < 0 && errno == EINTR) continue;
        close(fence);
        if (ready < 0 || watched.revents & (POLLERR | POLLNVAL)) return -EIO;
    }
    *address = buffer->data;
    return 0;
}

static inline int AHardwareBuffer_unlock(AHardwareBuffer* buffer, int32_t* fence) {
    if (fence) *fence = -1;
    return buffer ? 0 : -EINVAL;
}

#endif
