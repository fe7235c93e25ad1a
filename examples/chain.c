/* Runs y = x + x twice through NNAPI. All three tensors lie in one shared memory, laid out as the devices
 * prefer, and the second execution waits for the first through a fence.
 *
 *     nnsched build-abi --output abi
 *     cc examples/chain.c -Iabi/include -Labi -lneuralnetworks -Wl,-rpath,"$PWD/abi" -o chain
 *     NNSCHED_DEVICES=aidl-4 ./chain
 */
#define _GNU_SOURCE
#include <android/NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(call)                                              \
    do {                                                         \
        int code = (call);                                       \
        if (code) {                                              \
            fprintf(stderr, "%s failed with %d\n", #call, code); \
            exit(1);                                             \
        }                                                        \
    } while (0)

enum { COUNT = 5 };

typedef struct {
    uint32_t alignment, padding;
} Preference;

typedef struct {
    size_t offset, length;
} Region;

static ANeuralNetworksModel* doubling(void) {
    ANeuralNetworksOperandType tensor = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, (uint32_t[]){COUNT}, 0, 0};
    ANeuralNetworksOperandType scalar = {ANEURALNETWORKS_INT32, 0, NULL, 0, 0};
    int32_t none = ANEURALNETWORKS_FUSED_NONE;
    uint32_t x = 0, activation = 1, y = 2;

    ANeuralNetworksModel* model;
    CHECK(ANeuralNetworksModel_create(&model));
    CHECK(ANeuralNetworksModel_addOperand(model, &tensor));
    CHECK(ANeuralNetworksModel_addOperand(model, &scalar));
    CHECK(ANeuralNetworksModel_addOperand(model, &tensor));
    CHECK(ANeuralNetworksModel_setOperandValue(model, activation, &none, sizeof none));
    uint32_t operands[] = {x, x, activation};
    CHECK(ANeuralNetworksModel_addOperation(model, ANEURALNETWORKS_ADD, 3, operands, 1, &y));
    CHECK(ANeuralNetworksModel_identifyInputsAndOutputs(model, 1, &x, 1, &y));
    CHECK(ANeuralNetworksModel_finish(model));
    return model;
}

static uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

static size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

/* Makes room for one more tensor at the end of a pool. */
static Region append(size_t* size, Preference preference) {
    size_t length = round_up(COUNT * sizeof(float), preference.padding);
    Region region = {round_up(*size, preference.alignment), length};
    *size = region.offset + region.length;
    return region;
}

static ANeuralNetworksExecution* prepare(ANeuralNetworksCompilation* compilation,
                                         ANeuralNetworksMemory* memory, Region from, Region to) {
    ANeuralNetworksExecution* execution;
    CHECK(ANeuralNetworksExecution_create(compilation, &execution));
    CHECK(ANeuralNetworksExecution_enableInputAndOutputPadding(execution, true));
    CHECK(ANeuralNetworksExecution_setInputFromMemory(execution, 0, NULL, memory, from.offset, from.length));
    CHECK(ANeuralNetworksExecution_setOutputFromMemory(execution, 0, NULL, memory, to.offset, to.length));
    return execution;
}

int main(void) {
    ANeuralNetworksModel* model = doubling();
    ANeuralNetworksCompilation* compilation;
    CHECK(ANeuralNetworksCompilation_create(model, &compilation));
    CHECK(ANeuralNetworksCompilation_finish(compilation));

    Preference in, out;
    CHECK(ANeuralNetworksCompilation_getPreferredMemoryAlignmentForInput(compilation, 0, &in.alignment));
    CHECK(ANeuralNetworksCompilation_getPreferredMemoryPaddingForInput(compilation, 0, &in.padding));
    CHECK(ANeuralNetworksCompilation_getPreferredMemoryAlignmentForOutput(compilation, 0, &out.alignment));
    CHECK(ANeuralNetworksCompilation_getPreferredMemoryPaddingForOutput(compilation, 0, &out.padding));
    /* The tensor in the middle is an output and then an input, so it must suit both. */
    Preference both = {larger(in.alignment, out.alignment), larger(in.padding, out.padding)};

    size_t size = 0;
    Region source = append(&size, in), middle = append(&size, both), result = append(&size, out);
    printf("%zu bytes, with tensors at %zu, %zu and %zu\n", size, source.offset, middle.offset, result.offset);

    int fd = memfd_create("tensors", MFD_CLOEXEC);
    CHECK(ftruncate(fd, size));
    char* pool = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(pool == MAP_FAILED);
    ANeuralNetworksMemory* memory;
    CHECK(ANeuralNetworksMemory_createFromFd(size, PROT_READ | PROT_WRITE, fd, 0, &memory));
    close(fd);
    for (int i = 0; i < COUNT; i++) ((float*)(pool + source.offset))[i] = i + 1;

    ANeuralNetworksExecution* first = prepare(compilation, memory, source, middle);
    ANeuralNetworksExecution* second = prepare(compilation, memory, middle, result);
    ANeuralNetworksEvent *halfway, *done;
    CHECK(ANeuralNetworksExecution_startComputeWithDependencies(first, NULL, 0, 0, &halfway));
    const ANeuralNetworksEvent* dependencies[] = {halfway};
    CHECK(ANeuralNetworksExecution_startComputeWithDependencies(second, dependencies, 1, 0, &done));
    CHECK(ANeuralNetworksEvent_wait(done));
    for (int i = 0; i < COUNT; i++) {
        printf("%g%c", ((float*)(pool + result.offset))[i], i + 1 < COUNT ? ' ' : '\n');
    }

    ANeuralNetworksEvent_free(done);
    ANeuralNetworksEvent_free(halfway);
    ANeuralNetworksExecution_free(second);
    ANeuralNetworksExecution_free(first);
    ANeuralNetworksMemory_free(memory);
    ANeuralNetworksCompilation_free(compilation);
    ANeuralNetworksModel_free(model);
    return munmap(pool, size);
}
