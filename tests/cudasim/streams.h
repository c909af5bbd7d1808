// Streams and their time, which the simulated CUDA runtime and the simulated NCCL share.
// Everything here but `now` and `setting` needs the driver's lock.
#pragma once
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#pragma GCC visibility push(hidden)
namespace cudasim {

using Nanos = int64_t;
using Lock = std::unique_lock<std::mutex>;
constexpr Nanos kUnknown = INT64_MAX;

struct Task;

// A moment on a stream, by the monotonic clock. Behind a task that has no end yet, it is unknown.
class Moment {
 public:
  Moment(Nanos at = 0) : earliest_(at) {}
  explicit Moment(std::shared_ptr<Task> task) : task_(std::move(task)) {}
  Nanos get();
  bool is_known() { return get() != kUnknown; }
  void delay(Nanos work) { earliest_ += work, after_task_ += work; }
  void join(Moment other);  // becomes the later of the two

 private:
  Nanos earliest_ = 0;
  std::shared_ptr<Task> task_;
  Nanos after_task_ = 0;
};

// Work whose end can't be told at its launch: an NCCL kernel, or what must follow one.
struct Task {
  using Run = std::function<Nanos(Nanos start)>;  // gives the end, or kUnknown in order to be asked again
  std::vector<Moment> after;
  Run run;
  Nanos end = kUnknown;
};

// Adds work at that position of a stream, and moves the position to the work's end.
using Step = std::function<void(Moment& position)>;

struct Graph { std::vector<Step> steps; };

struct Stream {
  int device = 0;
  Moment busy_until;
  std::deque<Moment> queued;  // when each launch that is still waiting will end
  Graph* capture = nullptr;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  const void* capture_thread = nullptr;
  bool invalidated = false;
};

Nanos now();
long setting(const char* name, long fallback);
std::mutex& driver_lock();
Stream& stream_of(cudaStream_t handle);
bool has_sticky_error(int device);

// Launches the step, first blocking while the stream's queue is full. A capture keeps it for each replay instead.
void launch(Lock& lock, Stream& stream, const Step& step);
// The end of a new task, which runs once all of `after` are known.
Moment schedule(std::vector<Moment> after, Task::Run run);
// Runs the tasks that can run, oldest first, and wakes the threads in `wait_for_change`.
void advance();
void wait_for_change(Lock& lock);
void wait_for(Lock& lock, Moment moment);

}  // namespace cudasim
#pragma GCC visibility pop
