/* A client that is not Python. Its argument names a scene, and a failed assertion ends it. */
#include <android/NeuralNetworks.h>
#include <android/hardware_buffer.h>
#include <assert.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#define OK(call) assert(ANeuralNetworks##call == ANEURALNETWORKS_NO_ERROR)

enum { THREADS = 8, BYTES = 4 * sizeof(float) };

static ANeuralNetworksCompilation* negation(void) {
    ANeuralNetworksOperandType tensor = {ANEURALNETWORKS_TENSOR_FLOAT32, 1, (uint32_t[]){4}, 0, 0};
    uint32_t x = 0, y = 1;
    ANeuralNetworksModel* model;
    ANeuralNetworksCompilation* compilation;
    OK(Model_create(&model));
    OK(Model_addOperand(model, &tensor));
    OK(Model_addOperand(model, &tensor));
    OK(Model_addOperation(model, ANEURALNETWORKS_NEG, 1, &x, 1, &y));
    OK(Model_identifyInputsAndOutputs(model, 1, &x, 1, &y));
    OK(Model_finish(model));
    OK(Compilation_create(model, &compilation));
    OK(Compilation_finish(compilation));
    return compilation;
}

static ANeuralNetworksExecution* prepare(ANeuralNetworksCompilation* compilation, float* x, float* y) {
    ANeuralNetworksExecution* execution;
    OK(Execution_create(compilation, &execution));
    OK(Execution_setInput(execution, 0, NULL, x, BYTES));
    OK(Execution_setOutput(execution, 0, NULL, y, BYTES));
    return execution;
}

static void negate(ANeuralNetworksCompilation* compilation, int value) {
    float x[4] = {1, 2, 3, value}, y[4] = {0};
    ANeuralNetworksExecution* execution = prepare(compilation, x, y);
    ANeuralNetworksEvent* event = NULL;
    if (value % 3 == 0) OK(Execution_compute(execution));
    if (value % 3 == 1) OK(Execution_startCompute(execution, &event));
    if (value % 3 == 2) OK(Execution_startComputeWithDependencies(execution, NULL, 0, 0, &event));
    if (event) OK(Event_wait(event));
    assert(y[0] == -1 && y[3] == -value);
    ANeuralNetworksEvent_free(event);
    ANeuralNetworksExecution_free(execution);
}

static pthread_barrier_t together;
static ANeuralNetworksCompilation* common;

/* All race to make the process's first call, and then use their own compilation and a common one. */
static void* work(void* number) {
    pthread_barrier_wait(&together);
    ANeuralNetworksCompilation* own = negation();
    if (!number) common = own;
    pthread_barrier_wait(&together);
    for (int i = 0; i < 60; i++) negate(i % 2 ? own : common, 1000 * (intptr_t)number + i);
    return NULL;
}

static void threads(void) {
    pthread_t all[THREADS];
    pthread_barrier_init(&together, NULL, THREADS);
    for (intptr_t i = 0; i < THREADS; i++) pthread_create(&all[i], NULL, work, (void*)i);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
}

static void forking(void) {
    if (!fork()) {
        ANeuralNetworksModel* model;
        ANeuralNetworksCompilation_free(common);
        assert(ANeuralNetworksModel_create(&model) == ANEURALNETWORKS_OP_FAILED);
        assert(ANeuralNetworks_getRuntimeFeatureLevel() == ANEURALNETWORKS_FEATURE_LEVEL_8);
        exit(7);
    }
    int status;
    assert(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 7);
    negate(common, 1);
}

static void hardware_buffer(void) {
    AHardwareBuffer_Desc desc = {.width = 2 * BYTES, .height = 1, .layers = 1, .format = 1};
    AHardwareBuffer* buffer;
    assert(AHardwareBuffer_allocate(&desc, &buffer) == -EINVAL);
    desc.format = AHARDWAREBUFFER_FORMAT_BLOB;
    assert(AHardwareBuffer_allocate(&desc, &buffer) == 0);
    AHardwareBuffer_acquire(buffer);
    AHardwareBuffer_release(buffer);
    AHardwareBuffer_describe(buffer, &desc);
    assert(desc.stride == 2 * BYTES);

    float* numbers;
    assert(AHardwareBuffer_lock(buffer, 0, -1, NULL, (void**)&numbers) == 0);
    numbers[3] = 5;
    assert(AHardwareBuffer_unlock(buffer, NULL) == 0);
    ANeuralNetworksMemory* memory;
    ANeuralNetworksExecution* execution;
    ANeuralNetworksEvent* event;
    int fence;
    OK(Memory_createFromAHardwareBuffer(buffer, &memory));
    OK(Execution_create(common, &execution));
    OK(Execution_setInputFromMemory(execution, 0, NULL, memory, 0, BYTES));
    OK(Execution_setOutputFromMemory(execution, 0, NULL, memory, BYTES, BYTES));
    OK(Execution_startComputeWithDependencies(execution, NULL, 0, 0, &event));
    OK(Event_getSyncFenceFd(event, &fence));
    assert(AHardwareBuffer_lock(buffer, 0, fence, NULL, (void**)&numbers) == 0 && numbers[7] == -5);
    AHardwareBuffer_release(buffer);
}

/* It leaves many executions running, and one waiting for a fence that never signals. */
static void leave(void) {
    static float x[4], y[200][4];
    int ends[2];
    ANeuralNetworksEvent *never, *event;
    assert(pipe(ends) == 0);
    OK(Event_createFromSyncFenceFd(ends[0], &never));
    const ANeuralNetworksEvent* dependencies[] = {never};
    OK(Execution_startComputeWithDependencies(prepare(common, x, y[0]), dependencies, 1, 0, &event));
    for (int i = 1; i < 200; i++) OK(Execution_startCompute(prepare(common, x, y[i]), &event));
}

static volatile sig_atomic_t interrupts;

static void count(int number) { interrupts += number == SIGINT; }

int main(int argc, char** argv) {
    assert(argc == 2);
    if (!strcmp(argv[1], "interrupt")) {
        signal(SIGINT, SIG_DFL);
        negate(negation(), 1);
        raise(SIGINT);
        return 0;
    }
    signal(SIGINT, count);
    threads();
    negate(common, 1);
    raise(SIGINT);
    assert(interrupts == 1);
    assert(!strcmp(setlocale(LC_CTYPE, NULL), "C"));
    forking();
    hardware_buffer();
    leave();
    puts("left");
}
