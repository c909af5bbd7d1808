// The optional helper: the allocator's peaks, event times and the idle sampler, without Python's objects.
// `otel-gpu native build` compiles it against the installed torch. The GIL guards all but the sampler.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>
#include <vector>

namespace {

using Stats = c10::CachingDeviceAllocator::DeviceStats;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// The allocator. This is the twin of PeakTracker in _cuda/memory.py, and one set of tests runs on both.

constexpr const char* kPools[] = {"all", "small_pool", "large_pool"};
constexpr size_t kCounters = 9 * 3 + 2;

// Calls visit(name, pool or null, counter) for each counter that has a peak, always in one order.
template <typename Visit>
void each_counter(const Stats& s, Visit visit) {
#define GROUP(name) \
  for (size_t pool = 0; pool < 3; ++pool) visit(#name, kPools[pool], s.name[pool])
  GROUP(allocation); GROUP(segment); GROUP(active); GROUP(inactive_split);
  GROUP(allocated_bytes); GROUP(reserved_bytes); GROUP(active_bytes);
  GROUP(inactive_split_bytes); GROUP(requested_bytes);
#undef GROUP
  visit("oversize_allocations", nullptr, s.oversize_allocations);
  visit("oversize_segments", nullptr, s.oversize_segments);
}

using GraphPools = std::map<std::pair<unsigned long long, unsigned long long>, std::array<int64_t, 3>>;

template <typename S>
void keep_graph_pools(const S& stats, GraphPools& kept) {
  if constexpr (requires { stats.reserved_bytes_by_private_pools; })
    for (const auto& [id, counters] : stats.reserved_bytes_by_private_pools)
      for (size_t pool = 0; pool < 3; ++pool)
        if (counters[pool].peak > counters[pool].current)
          kept[id][pool] = std::max(kept[id][pool], counters[pool].peak);
}

struct Tracker {
  // What our resets have erased since the program's last.
  std::array<int64_t, kCounters> erased{};
  GraphPools erased_in_graph_pools;
  // The highest value since each mark. Values fall as marks rise: one hides every earlier one that is no higher.
  std::vector<std::pair<int64_t, int64_t>> highs;
  std::set<int64_t> open;
  int64_t last_mark = 0;

  void add(int64_t value) {
    while (!highs.empty() && highs.back().second <= value) highs.pop_back();
    highs.emplace_back(last_mark, value);
    if (highs.size() <= 2 * open.size() + 64) return;
    decltype(highs) needed;
    for (int64_t mark : open)
      if (auto high = since(mark); high != highs.end() && (needed.empty() || needed.back() != *high))
        needed.push_back(*high);
    highs = std::move(needed);
  }
  decltype(highs)::iterator since(int64_t mark) {
    return std::lower_bound(highs.begin(), highs.end(), std::pair(mark, INT64_MIN));
  }
  int64_t mark() { return *open.insert(++last_mark).first; }
};

// Never destroyed: a daemon thread may run a span while the process ends.
Tracker& tracker(long device) {
  static auto* all = new std::map<long, Tracker>;
  return (*all)[device];
}
c10::DeviceAllocator& allocator() { return *c10::getDeviceAllocator(c10::DeviceType::CUDA); }
Stats read(long device) { return allocator().getDeviceStats(c10::DeviceIndex(device)); }

PyObject* reading(const Stats& s, long long peak) {
  return Py_BuildValue("LLLL", peak, (long long)s.allocated_bytes[0].current,
                       (long long)s.reserved_bytes[0].current, (long long)s.num_alloc_retries);
}

PyObject* now(long device, long long) {
  Stats stats = read(device);
  return reading(stats, stats.allocated_bytes[0].peak);
}

PyObject* begin(long device, long long) {
  Stats stats = read(device);
  Tracker& t = tracker(device);
  const auto& allocated = stats.allocated_bytes[0];
  if (allocated.peak != allocated.current) {
    allocator().resetPeakStats(c10::DeviceIndex(device));
    auto kept = t.erased.begin();
    each_counter(stats, [&](auto, auto, const auto& counter) { *kept = std::max(*kept, counter.peak), ++kept; });
    keep_graph_pools(stats, t.erased_in_graph_pools);
  }
  t.add(allocated.peak);
  return Py_BuildValue("LLL", (long long)t.mark(), (long long)allocated.current, (long long)stats.num_alloc_retries);
}

PyObject* mark(long device, long long) { return PyLong_FromLongLong(tracker(device).mark()); }

PyObject* since(long device, long long mark) {
  Stats stats = read(device);
  Tracker& t = tracker(device);
  t.add(stats.allocated_bytes[0].peak);
  auto high = t.since(mark);
  if (high == t.highs.end()) throw std::out_of_range("that mark is not open");
  return reading(stats, high->second);
}

PyObject* release(long device, long long mark) {
  tracker(device).open.erase(mark);
  Py_RETURN_NONE;
}

PyObject* before_program_reset(long device, long long) {
  Tracker& t = tracker(device);
  t.add(read(device).allocated_bytes[0].peak);
  t.erased = {}, t.erased_in_graph_pools = {};
  Py_RETURN_NONE;
}

// Steals the key and the value. Either may be null after an error, which stays set.
void put(PyObject* dict, PyObject* key, PyObject* value) {
  if (dict && key && value) PyDict_SetItem(dict, key, value);
  Py_XDECREF(key);
  Py_XDECREF(value);
}
PyObject* path(const char* name, const char* pool) { return Py_BuildValue(pool ? "(ss)" : "(s)", name, pool); }

// By each counter's path in torch's nested dictionaries.
PyObject* erased(long device, long long) {
  Tracker t{tracker(device).erased, tracker(device).erased_in_graph_pools};  // a finalizer may run a span below
  PyObject* found = PyDict_New();
  auto kept = t.erased.begin();
  each_counter({}, [&](auto name, const char* pool, auto&) { put(found, path(name, pool), PyLong_FromLongLong(*kept++)); });
  for (const auto& [id, peaks] : t.erased_in_graph_pools)
    for (size_t pool = 0; pool < 3; ++pool)
      put(found, Py_BuildValue("(s(KK)s)", "reserved_bytes_by_private_pools", id.first, id.second, kPools[pool]),
          PyLong_FromLongLong(peaks[pool]));
  return found;
}

// Every counter as (current, peak), to be compared with torch's own reading.
PyObject* counters(long device, long long) {
  Stats stats = read(device);
  PyObject* found = PyDict_New();
  each_counter(stats, [&](auto name, const char* pool, const auto& counter) {
    put(found, path(name, pool), Py_BuildValue("LL", (long long)counter.current, (long long)counter.peak));
  });
  return found;
}

// The driver.

template <typename... Arguments>
auto driver(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function);
}

constexpr int kNotReady = 600;

// The twin of read_events in _cuda/driver.py, with the driver's last answer first. It gives up the GIL once for all.
PyObject* read_events(PyObject*, PyObject* list) try {
  static auto query = driver<void*>("cuEventQuery");
  static auto between = driver<float*, void*, void*>("cuEventElapsedTime");
  std::vector<std::array<void*, 3>> events(std::max<Py_ssize_t>(PyList_Size(list), 0) / 3);
  for (size_t i = 0; i < 3 * events.size(); ++i) events[i / 3][i % 3] = PyLong_AsVoidPtr(PyList_GetItem(list, i));
  if (PyErr_Occurred()) return nullptr;
  std::vector<float> times;
  times.reserve(2 * events.size());
  int answer = 0;
  long long seen_ns = 0;
  Py_BEGIN_ALLOW_THREADS
  for (auto [event, start, anchor] : events) {
    float since_start = 0, since_anchor = 0;
    if (event && (!start || times.empty())) answer = query(event);
    if (start && !answer) answer = between(&since_start, start, event);
    if (answer) break;
    seen_ns = Clock::now().time_since_epoch() / 1ns;  // the clock of Python's time.monotonic_ns
    if (anchor && (answer = between(&since_anchor, anchor, event))) break;
    times.insert(times.end(), {since_start, since_anchor});
  }
  Py_END_ALLOW_THREADS
  PyObject* found = PyList_New(times.size());
  for (size_t i = 0; found && i < times.size(); ++i) PyList_SET_ITEM(found, i, PyFloat_FromDouble(times[i]));
  return Py_BuildValue("iLN", answer, seen_ns, found);
} catch (const std::exception& error) {  // not `...`: Python ends a daemon thread by unwinding it
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// The idle sampler: a thread that asks one device's default stream whether it is empty, while a span is open.

Clock::duration thread_cpu_time() {
  timespec spent{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
  return spent.tv_sec * 1s + spent.tv_nsec * 1ns;
}

// Nearly all the cost is in waking up, which differs tenfold between machines. So the thread times itself.
struct Budget {
  static constexpr int kRestPerWork = 60;  // 1.67% of a core
  static constexpr auto kCredit = 1s;      // it may spend that long a time's share ahead
  static constexpr int kInstalments = 80;  // so that one costly sample leaves no gap
  Clock::time_point paid_until;
  Clock::duration spent = thread_cpu_time();

  Clock::duration shortest_interval() {
    auto now = Clock::now();
    auto before = std::exchange(spent, thread_cpu_time());
    paid_until = std::clamp(paid_until, now, now + 2 * kCredit) + (spent - before) * kRestPerWork;
    return (paid_until - now - kCredit) / kInstalments;
  }
};

struct Sampler {
  // Mean intervals: for some samples after the stream has flickered, otherwise, and at the most.
  static constexpr Clock::duration kDense = 600us, kSparse = 1800us, kLongest = 6ms;
  static constexpr int kDenseSamples = 100;
  static constexpr int kSamplesPerStretch = 150;  // once every open span has so many, the interval stretches
  static constexpr int kLongestCovered = 4;  // a sample stands for no more mean intervals than this, or milliseconds

  std::mutex mutex;
  std::condition_variable changed;
  int open = 0;
  bool parked = false, asking = false, stopped = false;
  Clock::time_point last;
  Clock::duration covered{}, idle{};
  long long squares = 0, variance = 0;          // of the samples' weights, and of `idle`; in square microseconds
  long long samples = 0, samples_at_start = 0;  // in all, and when the newest span opened
  int stretch = 1, dense_left = 0;
  bool was_empty = false, has_flipped = false;

  // A change between two samples is uncertain only in its moment, with a variance of a twelfth of the interval's
  // square. Where the stream flickers faster than we ask, answers change twice in a row as often as p(1 - p).
  // Those count half as much again, or the spans that happened to see few would pass for certain.
  void count(bool empty, Clock::duration weight) {
    covered += weight, idle += empty ? weight : 0ns, ++samples;
    bool flipped = empty != std::exchange(was_empty, empty), again = std::exchange(has_flipped, flipped);
    dense_left = flipped && again ? kDenseSamples : std::max(dense_left - 1, 0);
    long long square = (weight / 1us) * (weight / 1us);
    squares += square, variance += flipped ? square * (again ? 17 : 1) / 12 : 0;
  }

  void run(void* context) {
    int mode = 2;  // relaxed, or a query would end another thread's graph capture
    auto is_capturing = driver<void*, int*>("cuStreamIsCapturing");
    auto query = driver<void*>("cuStreamQuery");
    if (driver<void*>("cuCtxSetCurrent")(context) || driver<int*>("cuThreadExchangeStreamCaptureMode")(&mode)) return;
    std::minstd_rand random(Clock::now().time_since_epoch().count());
    std::uniform_int_distribution percent(60, 140);  // or the samples could fall into step with the program
    Budget budget;
    for (std::unique_lock lock(mutex);;) {
      stretch = std::min<long long>(1 + (samples - samples_at_start) / kSamplesPerStretch, kLongest / kDense);
      auto interval = std::min(std::max(stretch * (dense_left ? kDense : kSparse), budget.shortest_interval()), kLongest);
      if (changed.wait_for(lock, interval * percent(random) / 100, [&, was = stretch] { return stretch != was; }))
        continue;  // a span has opened
      if (stopped) return;
      if (!open) {
        parked = true;
        changed.wait(lock, [&] { return !parked; });
        continue;
      }
      asking = true;
      lock.unlock();
      // The first call fails while a blocking stream captures, and the second would then end that capture.
      int capturing = 0, answer = is_capturing(nullptr, &capturing) || capturing ? -1 : query(nullptr);
      lock.lock();
      asking = false;
      auto now = Clock::now();
      auto weight = std::min(now - std::exchange(last, now), kLongestCovered * std::max<Clock::duration>(interval, 1ms));
      if (answer == 0 || answer == kNotReady) count(answer == 0, weight);
      if (stopped) return changed.notify_all();
    }
  }
};

auto* samplers = new std::map<long, Sampler*>;

// Before the driver is unloaded.
void stop_samplers() {
  for (auto& [device, sampler] : *samplers) {
    std::unique_lock lock(sampler->mutex);
    sampler->stopped = true;
    sampler->changed.wait_for(lock, 200ms, [s = sampler] { return !s->asking; });
  }
}

Sampler& sampler(long device, long long context) {
  Sampler*& found = (*samplers)[device];
  if (!found) {
    [[maybe_unused]] static int once =
        Py_AtExit(stop_samplers) | pthread_atfork(nullptr, nullptr, [] { samplers = new std::map<long, Sampler*>; });
    sigset_t all, before;  // the program's signals must not land on this thread
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    try {
      std::thread([s = found = new Sampler, context] {
        pthread_setname_np(pthread_self(), "otel_gpu.idle");
        try { s->run((void*)context); } catch (const std::exception&) {}
      }).detach();
    } catch (const std::system_error&) {}  // with no samples, spans have no idle time
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  return *found;
}

PyObject* totals(Sampler& s, int change) {
  std::unique_lock lock(s.mutex);
  s.open += change;
  if (change > 0) {
    if (s.parked || s.stretch > 1) s.parked = false, s.stretch = 1, s.last = Clock::now(), s.changed.notify_all();
    s.samples_at_start = s.samples;
  }
  long long covered = s.covered / 1ns, idle = s.idle / 1ns, squares = s.squares, variance = s.variance;
  lock.unlock();
  return Py_BuildValue("LLLL", covered, idle, squares, variance);
}
PyObject* start_sampling(long device, long long context) { return totals(sampler(device, context), 1); }
PyObject* stop_sampling(long device, long long context) { return totals(sampler(device, context), -1); }

// Each of the functions above takes a device's index and perhaps one more integer.
template <PyObject* (*function)(long, long long)>
PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  if (count < 1) return PyErr_Format(PyExc_TypeError, "a device's index is needed");
  long device = PyLong_AsLong(arguments[0]);
  long long number = count > 1 ? PyLong_AsLongLong(arguments[1]) : 0;
  PyObject* result = PyErr_Occurred() ? nullptr : function(device, number);
  if (PyErr_Occurred()) Py_CLEAR(result);
  return result;
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

#define METHOD(name) {#name, (PyCFunction)(void*)call<name>, METH_FASTCALL, nullptr}
PyMethodDef methods[] = {
    METHOD(now), METHOD(begin), METHOD(mark), METHOD(since), METHOD(release), METHOD(before_program_reset),
    METHOD(erased), METHOD(counters), METHOD(start_sampling), METHOD(stop_sampling),
    {"read_events", read_events, METH_O, nullptr}, {},
};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "otel_gpu_helper", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_otel_gpu_helper() { return PyModule_Create(&module); }
