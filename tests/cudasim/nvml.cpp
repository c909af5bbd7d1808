// A simulated NVML beside the simulated CUDA runtime, so that tests run NVIDIA's own Python bindings.
// README.md states the model.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#if __has_include(<nvml.h>)
#include <nvml.h>
#else
#include "nvml_subset.h"
#endif

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

extern "C" int cudasim_contexts();
extern "C" int64_t cudasim_busy_until(int device);

using Count = unsigned long long;

struct nvmlDevice_st {
  int device;     // CUDA's index
  bool instance;  // a MIG instance of that card
};
struct nvmlEventSet_st {
  int devices = 0;
  std::deque<nvmlEventData_t> waiting;
};

namespace {

constexpr int kMaxDevices = 8;
constexpr unsigned kInstanceId = 1, kNoInstance = 0xFFFFFFFF, kMilliwatts = 250000;
constexpr Count kIdle = 0x1, kReservedBytes = 256 << 20;

struct Card { Count reasons = 0, corrected = 0, uncorrected = 0; int64_t calls = 0; };
struct State {
  std::mutex mutex;
  std::condition_variable xid_came;
  bool initialized = false;
  Card cards[kMaxDevices];
  nvmlDevice_st handles[2][kMaxDevices];
  std::vector<nvmlEventSet_t> sets;
  std::map<std::string, int> errors;  // by function, or "" for all
  int64_t hang_until = 0;
  State() {
    for (int d = 0; d < kMaxDevices; ++d) handles[0][d] = {d, false}, handles[1][d] = {d, true};
    static State* self = this;
    pthread_atfork([] { self->mutex.lock(); }, [] { self->mutex.unlock(); },
                   [] { new (&self->xid_came) std::condition_variable, self->mutex.unlock(); });
  }
};
State& sim() { static State* state = new State; return *state; }

long setting(const char* name, long fallback) {
  const char* text = getenv(name);
  return text ? atol(text) : fallback;
}
bool is_mig() { return setting("CUDASIM_MIG", 0); }
int device_count() { int n; cudaGetDeviceCount(&n); return n; }
int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
void pause() { std::this_thread::sleep_for(std::chrono::milliseconds(5)); }
bool is_busy(nvmlDevice_t card) { return cudasim_busy_until(card->device) > now(); }

cudaDeviceProp properties(int device) { cudaDeviceProp p; cudaGetDeviceProperties(&p, device); return p; }
std::string uuid_of(const nvmlDevice_st& card) {
  std::string text = card.instance ? "MIG-" : "GPU-";
  auto uuid = properties(card.device).uuid;
  for (int i = 0; i < 16; ++i) {
    char digits[3];  // under MIG, CUDA's UUID is the instance's, and the card has another
    snprintf(digits, sizeof digits, "%02x", uint8_t(uuid.bytes[i] ^ (is_mig() && !card.instance ? 0xff : 0)));
    text += (i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "") + std::string(digits);
  }
  return text;
}
// Asks on a thread of its own, and only where there is a context, so that the caller's is left as it was.
Count used_bytes(int device) {
  size_t free = 0, total = 0;
  if (cudasim_contexts() >> device & 1) std::thread([&] { cudaSetDevice(device), cudaMemGetInfo(&free, &total); }).join();
  return total - free;
}
nvmlReturn_t copy(const std::string& text, char* to, unsigned length) {
  return text.size() < length ? (strcpy(to, text.c_str()), NVML_SUCCESS) : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t enter(std::unique_lock<std::mutex>& lock, const char* function, nvmlDevice_t card) {
  while (now() < sim().hang_until) lock.unlock(), pause(), lock.lock();
  if (!sim().initialized) return NVML_ERROR_UNINITIALIZED;
  if (card) ++sim().cards[card->device].calls;
  return nvmlReturn_t(std::max(sim().errors[function], sim().errors[""]));
}

}  // namespace

#define ENTER(card)                   \
  std::unique_lock lock(sim().mutex); \
  if (nvmlReturn_t error = enter(lock, __func__, card)) return error
// For what a MIG instance does not have by itself.
#define ENTER_CARD(card) \
  ENTER(card);           \
  if (card->instance) return NVML_ERROR_INVALID_ARGUMENT

extern "C" {

// Controls for tests, reached through ctypes.CDLL(None). They take CUDA's index.
void cudasim_throttle(int device, int mask) { std::lock_guard lock(sim().mutex); sim().cards[device].reasons = mask; }
void cudasim_ecc(int device, int corrected, int uncorrected) {
  std::lock_guard lock(sim().mutex);
  sim().cards[device].corrected += corrected, sim().cards[device].uncorrected += uncorrected;
}
void cudasim_xid(int device, int xid, int instance) {
  std::lock_guard lock(sim().mutex);
  for (nvmlEventSet_t set : sim().sets)
    if (set->devices >> device & 1)
      set->waiting.push_back({&sim().handles[0][device], nvmlEventTypeXidCriticalError, Count(xid), unsigned(instance), kNoInstance});
  sim().xid_came.notify_all();
}
void cudasim_nvml_fail(const char* function, int error) { std::lock_guard lock(sim().mutex); sim().errors[function] = error; }
void cudasim_nvml_hang(int ms) { std::lock_guard lock(sim().mutex); sim().hang_until = now() + ms * 1000000LL; }
int64_t cudasim_nvml_calls(int device) { std::lock_guard lock(sim().mutex); return sim().cards[device].calls; }

nvmlReturn_t nvmlInitWithFlags(unsigned) {
  std::lock_guard lock(sim().mutex);
  return (sim().initialized = setting("CUDASIM_NVML", 1)) ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED;
}
nvmlReturn_t nvmlInit_v2() { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlInit() { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }
const char* nvmlErrorString(nvmlReturn_t) { return "Simulated error"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) { ENTER(nullptr); return copy("simulated", version, length); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) { *version = CUDART_VERSION; return NVML_SUCCESS; }

// Finding a card. NVML counts them in the opposite order to CUDA.
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) { ENTER(nullptr); *count = device_count(); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* card) {
  ENTER(nullptr);
  if (index >= unsigned(device_count())) return NVML_ERROR_INVALID_ARGUMENT;
  *card = &sim().handles[0][device_count() - 1 - index];
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* card) {
  ENTER(nullptr);
  for (int instance = 0; instance <= is_mig(); ++instance)
    for (int d = 0; d < device_count(); ++d)
      if (uuid_of(sim().handles[instance][d]) == uuid) return *card = &sim().handles[instance][d], NVML_SUCCESS;
  return NVML_ERROR_NOT_FOUND;
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t card, char* uuid, unsigned length) { ENTER(card); return copy(uuid_of(*card), uuid, length); }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t card, char* name, unsigned length) {
  ENTER(card);
  return copy(properties(card->device).name, name, length);
}
nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t instance, nvmlDevice_t* card) {
  ENTER(instance);
  *card = &sim().handles[0][instance->device];
  return instance->instance ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}
nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t instance, unsigned* id) {
  ENTER(instance);
  *id = kInstanceId;
  return instance->instance ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

// Readings.
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t card, nvmlUtilization_t* utilization) {
  ENTER(card);
  if (is_mig()) return NVML_ERROR_NOT_SUPPORTED;
  *utilization = {is_busy(card) ? 100u : 0u, 0};
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t card, nvmlMemory_v2_t* memory) {
  ENTER(card);
  Count usable = properties(card->device).totalGlobalMem, used = used_bytes(card->device);
  *memory = {memory->version, usable + kReservedBytes, kReservedBytes, usable - used, used};
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t card, nvmlMemory_t* memory) {
  ENTER(card);
  Count usable = properties(card->device).totalGlobalMem, used = used_bytes(card->device);
  *memory = {usable + kReservedBytes, usable - used, used + kReservedBytes};
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t card, unsigned* milliwatts) { ENTER_CARD(card); *milliwatts = kMilliwatts; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t card, Count* millijoules) {
  ENTER_CARD(card);
  *millijoules = now() / 1000000 * (kMilliwatts / 1000);
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t card, nvmlTemperatureSensors_t, unsigned* celsius) {
  ENTER_CARD(card);
  *celsius = 60 + card->device;
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t card, nvmlTemperature_t* reading) {
  ENTER_CARD(card);
  reading->temperature = 60 + card->device;
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t card, nvmlClockType_t clock, unsigned* megahertz) {
  ENTER_CARD(card);
  *megahertz = clock == NVML_CLOCK_MEM ? 2600 : sim().cards[card->device].reasons & ~kIdle ? 900 : 1800;
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t card, Count* reasons) {
  ENTER_CARD(card);
  *reasons = sim().cards[card->device].reasons | (is_busy(card) ? 0 : kIdle);
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t card, Count* reasons) {
  ENTER_CARD(card);
  *reasons = sim().cards[card->device].reasons | (is_busy(card) ? 0 : kIdle);
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t card, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t, Count* count) {
  ENTER_CARD(card);
  *count = kind == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? sim().cards[card->device].uncorrected : sim().cards[card->device].corrected;
  return NVML_SUCCESS;
}

// Events. Those from before a card was registered are not recorded.
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  ENTER(nullptr);
  sim().sets.push_back(*set = new nvmlEventSet_st);
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t card, Count types, nvmlEventSet_t set) {
  ENTER_CARD(card);
  if (types != nvmlEventTypeXidCriticalError) return NVML_ERROR_NOT_SUPPORTED;
  set->devices |= 1 << card->device;
  return NVML_SUCCESS;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* event, unsigned timeout_ms) {
  ENTER(nullptr);
  if (!sim().xid_came.wait_for(lock, std::chrono::milliseconds(timeout_ms), [&] { return !set->waiting.empty(); }))
    return NVML_ERROR_TIMEOUT;
  *event = set->waiting.front(), set->waiting.pop_front();
  return NVML_SUCCESS;
}

// Where there is an NVML, PyTorch asks it for the card's processes as it words an out-of-memory error. It first
// insists on finding these functions, and a list of the driver's.
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char*, nvmlDevice_t* card) { return nvmlDeviceGetHandleByIndex_v2(0, card); }
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t, unsigned* count, nvmlProcessInfo_v1_t*) { *count = 0; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t, unsigned, nvmlIntNvLinkDeviceType_t*) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t, unsigned, nvmlPciInfo_t*) { return NVML_ERROR_NOT_SUPPORTED; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  int (*unsupported)() = [] { return int(cudaErrorNotSupported); };
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
// torch 2.7 looks its list up by name.
#define UNSUPPORTED(name) int name() { return cudaErrorNotSupported; }
UNSUPPORTED(cuMemsetD32Async) UNSUPPORTED(cuStreamWriteValue32)
UNSUPPORTED(cuDeviceGetAttribute) UNSUPPORTED(cuGetErrorString) UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve) UNSUPPORTED(cuMemCreate) UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemGetAllocationGranularity) UNSUPPORTED(cuMemImportFromShareableHandle) UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemRelease) UNSUPPORTED(cuMemSetAccess) UNSUPPORTED(cuMemUnmap) UNSUPPORTED(cuMulticastAddDevice)
UNSUPPORTED(cuMulticastBindMem) UNSUPPORTED(cuMulticastCreate)

}  // extern "C"
