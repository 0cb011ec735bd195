/* A stand-in for the CANN runtime. Device memory is host memory and kernels compute nothing: Python supplies values.
 *
 * Everything runs at once on the calling thread, so streams are only bookkeeping, kept as vector clocks. Each task on a
 * stream takes the next tick, and known[a][b] is the last tick of stream b that the next task on stream a must follow.
 * standins.py appends every other symbol that torch_npu names, as NOTHING or KERNEL.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 100000, NO_SUCH_DEVICE = 107001, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001, NO_MODEL = 561000 };
enum { DEVICE_TO_HOST = 2, MAX_STREAMS = 1024, MAX_AXES = 64, POISON = 0xFF };
enum { CUBE_CORES = 0, VECTOR_CORES = 1, JIT_COMPILE = 2, TOTAL_MEMORY = 301, ON_HOST = 0, UNREGISTERED = 2 };
#define DEVICE_BYTES (64ull << 30)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
#define LOCKED(statement) do { pthread_mutex_lock(&lock); statement; pthread_mutex_unlock(&lock); } while (0)

uint64_t emulator_launches, emulator_host_syncs;

/* The operator that this thread is inside. `unmodelled` counts its kernels whose values nobody has computed yet,
 * and `blind` says that the host has read from the device since. */
static __thread struct { int open, unmodelled, blind, stream, polling, waited; } call;
static __thread char message[256];
const char *aclGetRecentErrMsg(void) { return message; }

static void host_waits(void) { emulator_host_syncs++; call.waited |= call.open; }
int emulator_waited(void) { int waited = call.waited; call.waited = 0; return waited; }

/* Devices */

static __thread int device = -1;

static unsigned device_count(void) {
    const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    unsigned count = 0;
    if (!visible) return 8;
    for (char *end; *visible >= '0' && *visible <= '9'; visible = end + (*end == ',')) {
        strtol(visible, &end, 10);
        count++;
    }
    return count;
}

int aclrtGetDeviceCount(unsigned *count) { *count = device_count(); return OK; }
int aclrtSetDevice(int index) {
    if (index < 0 || (unsigned)index >= device_count()) return NO_SUCH_DEVICE;
    device = index;
    return OK;
}
int aclrtGetDevice(int *index) { if (device < 0) return NO_CONTEXT; *index = device; return OK; }
int aclrtGetCurrentContext(uintptr_t *context) { *context = device + 1; return OK; }
int aclrtSetCurrentContext(uintptr_t context) { device = (int)context - 1; return OK; }
int aclrtGetPrimaryCtxState(int index, unsigned *flags, int *active) { *active = 1; return OK; }
int aclrtGetMemInfo(int kind, size_t *available, size_t *total) { *available = *total = DEVICE_BYTES; return OK; }
const char *aclrtGetSocName(void) {
    const char *chip = getenv("MINDSPEED_EMULATED_CHIP");
    if (chip && !strcmp(chip, "950")) return "Ascend950PR_9599";
    return chip && !strcmp(chip, "a3") ? "Ascend910_9391" : "Ascend910B1";
}
int aclrtDeviceCanAccessPeer(int *can) { *can = 1; return OK; }
int aclrtGetLogicDevIdByUserDevId(int index, int *logical) { *logical = index; return OK; }
int aclrtDeviceGetUuid(int index, char *uuid) { memset(uuid, index, 16); return OK; }

/* Every chip is given the cores, cache and memory of a 910B1. */
int aclGetDeviceCapability(unsigned index, int kind, int64_t *value) {
    *value = kind == CUBE_CORES ? 24 : kind == VECTOR_CORES ? 48 : 192 << 20;
    return OK;
}
int aclrtGetResInCurrentThread(int kind, unsigned *cores) { *cores = kind == CUBE_CORES ? 24 : 48; return OK; }
int aclrtGetDeviceResLimit(int index, int kind, unsigned *cores) { return aclrtGetResInCurrentThread(kind, cores); }
int aclrtGetStreamResLimit(void *stream, int kind, unsigned *cores) { return aclrtGetResInCurrentThread(kind, cores); }
int aclrtGetDeviceInfo(unsigned index, int attribute, int64_t *value) {
    *value = attribute == TOTAL_MEMORY ? (int64_t)DEVICE_BYTES : 0;
    return OK;
}

/* Overflow gives infinity, bf16 exists, and kernels are not compiled on demand. */
int aclGetCannAttributeList(const int **list, size_t *count) {
    static const int attributes[] = {0, 1, JIT_COMPILE};
    *list = attributes;
    *count = 3;
    return OK;
}
int aclGetCannAttribute(int attribute, int *value) { *value = attribute != JIT_COMPILE; return OK; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return OK; }
int aclrtGetStreamOverflowSwitch(void *stream, unsigned *on) { *on = 0; return OK; }
int aclsysGetCANNVersion(int package, char *version) { strcpy(version, "9.0.0"); return OK; }
int aclsysGetVersionStr(char *package, char *version) { strcpy(version, "9.0.0"); return OK; }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value, size_t size) { snprintf(value, size, "disable"); return OK; }

/* Streams and events. A stream's handle is its index; index 0 is the null stream. */

typedef uintptr_t Stream;
typedef struct { size_t length; uint64_t *ticks; } Event;

static uint64_t known[MAX_STREAMS][MAX_STREAMS], host_known[MAX_STREAMS], allocator_known[MAX_STREAMS];
static size_t streams = 1;

/* A copy to pinned memory that the host has not waited for. Its target holds poison meanwhile. */
typedef struct Transfer { struct Transfer *next; char *target; size_t size; Stream stream; uint64_t tick; char data[]; } Transfer;
static Transfer *transfers;

static void finish_transfers(const uint64_t *ticks, size_t length, const char *start, size_t size) {
    for (Transfer **link = &transfers, *each; (each = *link);) {
        int reached = each->stream < length && each->tick <= ticks[each->stream];
        if (reached || (start < each->target + each->size && each->target < start + size)) {
            memcpy(each->target, each->data, each->size);
            *link = each->next;
            free(each);
        } else link = &each->next;
    }
}

static void join(uint64_t *into, const uint64_t *ticks, size_t length) {
    for (size_t i = 0; i < length; i++) if (into[i] < ticks[i]) into[i] = ticks[i];
}
static void host_reaches(const uint64_t *ticks, size_t length) {
    join(host_known, ticks, length);
    finish_transfers(ticks, length, NULL, 0);
}

int aclrtCreateStream(Stream *stream) {
    LOCKED(*stream = streams < MAX_STREAMS ? streams++ : 0);
    return *stream ? OK : INVALID;
}
int aclrtCreateStreamWithConfig(Stream *stream) { return aclrtCreateStream(stream); }
int aclrtStreamGetId(Stream stream, int *id) { *id = (int)stream; return OK; }

int aclrtCreateEventWithFlag(Event **event) { return (*event = calloc(1, sizeof(Event))) ? OK : OUT_OF_MEMORY; }
int aclrtCreateEventExWithFlag(Event **event) { return aclrtCreateEventWithFlag(event); }
int aclrtDestroyEvent(Event *event) { free(event->ticks); free(event); return OK; }
int aclrtRecordEvent(Event *event, Stream stream) {
    LOCKED({
        event->length = streams;
        event->ticks = realloc(event->ticks, streams * sizeof(uint64_t));
        memcpy(event->ticks, known[stream], streams * sizeof(uint64_t));
    });
    return OK;
}
int aclrtStreamWaitEvent(Stream stream, Event *event) { LOCKED(join(known[stream], event->ticks, event->length)); return OK; }
int aclrtEventElapsedTime(float *milliseconds) { *milliseconds = 0; return OK; }
int aclrtEventGetTimestamp(Event *event, uint64_t *time) { *time = 0; return OK; }

int aclrtSynchronizeEvent(Event *event) {
    LOCKED({ host_waits(); host_reaches(event->ticks, event->length); });
    return OK;
}
int aclrtSynchronizeStream(Stream stream) {
    call.stream = stream;
    LOCKED({ host_waits(); host_reaches(known[stream], streams); });
    return OK;
}
int aclrtSynchronizeStreamWithTimeout(Stream stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDevice(void) {
    LOCKED({ host_waits(); for (size_t i = 0; i < streams; i++) host_reaches(known[i], streams); });
    return OK;
}
int aclrtSynchronizeDeviceWithTimeout(void) { return aclrtSynchronizeDevice(); }

/* Every query answers "done". The allocators ask all the time, and the program learns nothing from that, so only its
 * own queries, marked by emulator_polling, order anything. */
static void answer_done(const uint64_t *ticks, size_t length) {
    join(call.polling ? host_known : allocator_known, ticks, length);
    finish_transfers(ticks, length, NULL, 0);
}
void emulator_polling(int polling) { call.polling = polling; }
int aclrtQueryEventStatus(Event *event, int *status) { LOCKED(answer_done(event->ticks, event->length)); *status = 1; return OK; }
int aclrtQueryEventWaitStatus(Event *event, int *status) { *status = 0; return OK; }
int aclrtStreamQuery(Stream stream, int *status) { LOCKED(answer_done(known[stream], streams)); *status = 0; return OK; }

uint64_t emulator_tick(int stream) { uint64_t tick; LOCKED(tick = ++known[stream][stream]); return tick; }
uint64_t emulator_known(int stream, int other) {
    return known[stream][other] > host_known[other] ? known[stream][other] : host_known[other];
}
uint64_t emulator_allocator_known(int stream) { return allocator_known[stream]; }

/* Memory */

typedef struct Pinned { struct Pinned *next; char *start; size_t size; } Pinned;
static Pinned *pinned;

int aclrtMalloc(void **pointer, size_t size) { return posix_memalign(pointer, 4096, size ? size : 1) ? OUT_OF_MEMORY : OK; }
int aclrtMallocAlign32(void **pointer, size_t size) { return aclrtMalloc(pointer, size); }
int aclrtFree(void *pointer) { free(pointer); return OK; }

int aclrtMallocHost(void **pointer, size_t size) {
    if (aclrtMalloc(pointer, size)) return OUT_OF_MEMORY;
    Pinned *block = malloc(sizeof *block);
    LOCKED({ block->next = pinned; block->start = memset(*pointer, POISON, size); block->size = size; pinned = block; });
    return OK;
}
int aclrtMallocHostWithCfg(void **pointer, size_t size) { return aclrtMallocHost(pointer, size); }
int aclrtFreeHost(void *pointer) {
    Pinned **link = &pinned, *block;
    LOCKED({
        while ((block = *link) && block->start != pointer) link = &block->next;
        if (block) { finish_transfers(NULL, 0, block->start, block->size); *link = block->next; }
    });
    free(block);
    free(pointer);
    return OK;
}
int aclrtHostRegister(void *pointer, uint64_t size, int kind, void **on_device) { *on_device = pointer; return OK; }

static int is_pinned(const char *pointer) {
    for (Pinned *block = pinned; block; block = block->next)
        if (block->start <= pointer && pointer < block->start + block->size) return 1;
    return 0;
}
int emulator_is_pinned(const char *pointer) { int answer; LOCKED(answer = is_pinned(pointer)); return answer; }
int aclrtPointerGetAttributes(const char *pointer, struct { unsigned id, kind, page_size; } *attributes) {
    attributes->id = 0;
    attributes->kind = emulator_is_pinned(pointer) ? ON_HOST : UNREGISTERED;
    attributes->page_size = 4096;
    return OK;
}

/* After a kernel without values a copy would spread garbage, perhaps over an input that the model has yet to read.
 * Every read by the host ends here too, as of the largest element in bincount's wrapper. It gets zeros, so that nothing
 * depends on stale memory, and the model then decides the results' sizes as well as their values. */
int aclrtMemcpy(void *target, size_t capacity, const void *source, size_t size, int kind) {
    if (size > capacity) return INVALID;
    if (call.unmodelled && kind != DEVICE_TO_HOST) return OK;
    LOCKED({ finish_transfers(NULL, 0, source, size); finish_transfers(NULL, 0, target, size); });
    call.blind = call.unmodelled > 0;
    call.blind ? memset(target, 0, size) : memmove(target, source, size);
    return OK;
}
int aclrtMemcpyAsync(void *target, size_t capacity, const void *source, size_t size, int kind, Stream stream) {
    uint64_t tick = emulator_tick(call.stream = stream);
    if (call.unmodelled) return OK;
    int status = aclrtMemcpy(target, capacity, source, size, kind);
    if (status == OK && kind == DEVICE_TO_HOST) LOCKED({
        Transfer *late = is_pinned(target) ? malloc(sizeof *late + size) : NULL;
        if (late) {
            late->next = transfers; late->target = target; late->size = size; late->stream = stream; late->tick = tick;
            memcpy(late->data, target, size);
            memset(target, POISON, size);
            transfers = late;
        }
    });
    return status;
}
int aclrtMemcpyAsyncWithCondition(void *target, size_t capacity, const void *source, size_t size, int kind, Stream stream) {
    return aclrtMemcpyAsync(target, capacity, source, size, kind, stream);
}
int aclrtMemset(void *target, size_t capacity, int value, size_t size) {
    if (size > capacity) return INVALID;
    memset(target, value, size);
    return OK;
}
int aclrtMemsetAsync(void *target, size_t capacity, int value, size_t size, Stream stream) {
    emulator_tick(call.stream = stream);
    return aclrtMemset(target, capacity, value, size);
}

/* Kernels */

void emulator_open(void) { call.open = 1; call.unmodelled = call.blind = call.stream = 0; }
int emulator_unmodelled(void) { return call.unmodelled; }
int emulator_blind(void) { return call.blind; }
void emulator_modelled(void) { call.unmodelled = call.blind = 0; }
/* Twice the stream that the operator used, plus one if it still needs values. */
int emulator_close(void) {
    int outcome = 2 * call.stream + (call.unmodelled > 0);
    call.open = call.unmodelled = 0;
    return outcome;
}

static int refuse(const char *name) {
    snprintf(message, sizeof message, "The NPU emulator has no model of %s, which was launched outside any operator.", name);
    return NO_MODEL;
}
static int launch(const char *name, Stream stream) {
    if (!call.open) return refuse(name);
    call.unmodelled++;
    call.stream = stream;
    LOCKED({ emulator_launches++; known[stream][stream]++; });
    return OK;
}

int aclopCompileAndExecute(const char *name, int inputs, void *input_descriptions, void *input_buffers, int outputs,
                           void *output_descriptions, void *output_buffers, void *attributes, int engine, int flag,
                           const char *path, Stream stream) {
    return launch(name, stream);
}
int aclopCompileAndExecuteV2() __attribute__((alias("aclopCompileAndExecute")));

/* Private formats are laid out like any other tensor, in a storage of as many elements. */
static __thread struct { int64_t sizes[MAX_AXES]; uint64_t axes; } described;
void *aclCreateTensor(const int64_t *sizes, uint64_t axes) {
    described.axes = axes < MAX_AXES ? axes : MAX_AXES;
    memcpy(described.sizes, sizes, described.axes * sizeof *sizes);
    return &described;
}
int aclnnNpuFormatCastCalculateSizeAndFormat(void *tensor, int format, int dtype, int64_t **sizes, uint64_t *axes, int *actual) {
    *sizes = memcpy(malloc(sizeof described.sizes), described.sizes, sizeof described.sizes);
    *axes = described.axes;
    *actual = format;
    return OK;
}

/* An output whose shape depends on the data starts out empty, and is resized when its values are known. */
int aclGetViewShape(void *tensor, int64_t **sizes, uint64_t *count) {
    call.blind = call.unmodelled > 0;
    *sizes = calloc(1, sizeof **sizes);
    *count = 1;
    return OK;
}

static int nothing(void) { return OK; }
static void *descriptor(void) { return &lock; }
#define NOTHING(name) int name(void) __attribute__((alias("nothing")));
#define DESCRIPTOR(name) void *name(void) __attribute__((alias("descriptor")));
#define REFUSED(name) int name(void) { return refuse(#name); }
#define KERNEL(name) NOTHING(name##GetWorkspaceSize) \
    int name(void *workspace, uint64_t size, void *executor, Stream stream) { return launch(#name, stream); }

DESCRIPTOR(aclCreateTensorList) DESCRIPTOR(aclCreateScalar) DESCRIPTOR(aclCreateScalarList)
DESCRIPTOR(aclCreateIntArray) DESCRIPTOR(aclCreateBoolArray) DESCRIPTOR(aclCreateFloatArray)
DESCRIPTOR(aclCreateTensorDesc) DESCRIPTOR(aclCreateDataBuffer) DESCRIPTOR(aclopCreateAttr)
NOTHING(HcclSetConfig)
KERNEL(aclStft) KERNEL(aclRfft1D)
/* Pretending that these worked would leave garbage: compiled kernels, graph capture, shared and batched memory. */
REFUSED(rtKernelLaunch) REFUSED(aclrtLaunchKernelWithHostArgs) REFUSED(aclmdlRICaptureBegin)
REFUSED(aclrtIpcMemGetExportKey) REFUSED(aclrtReserveMemAddress) REFUSED(aclrtLaunchHostFunc) REFUSED(aclrtLaunchCallback)
REFUSED(aclrtMemcpyBatch) REFUSED(aclrtMemcpyBatchAsync)
