// A simulated NCCL, under PyTorch's real process groups, watchdog and Flight Recorder. README.md states the model.
//
// A call, or a group of calls, is one kernel. When its stream is about to reach it, each call sends its peers a
// message with that time and its input. Once it has theirs, it writes its own output and knows when it ends.
// The ranks of a communicator are joined by Unix sockets, and each has a thread that sleeps on them.
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "streams.h"

// nccl.h includes these three headers, which need others that no wheel has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

using namespace cudasim;

namespace {

constexpr Nanos kLatency = 20000;
// Ranks settle a kernel's end this far ahead, so that a busy host does not delay it. No abort takes that back.
constexpr Nanos kLookahead = 100000000;
constexpr size_t kMostBytesMoved = 256 << 10;

// Numbers.

struct SmallFloat { int exponent_bits, fraction_bits; bool has_infinity; };
constexpr SmallFloat kHalf{5, 10, true}, kBfloat{8, 7, true}, kE4m3{4, 3, false}, kE5m2{5, 2, true};

double decode(SmallFloat format, unsigned bits) {
  auto [exponent_bits, fraction_bits, has_infinity] = format;
  unsigned top = (1 << exponent_bits) - 1, one = 1 << fraction_bits;
  unsigned exponent = bits >> fraction_bits & top, fraction = bits & (one - 1);
  double size = ldexp(exponent ? one + fraction : fraction, std::max<int>(exponent, 1) - top / 2 - fraction_bits);
  if (exponent == top && has_infinity) size = fraction ? NAN : INFINITY;
  if (exponent == top && fraction == one - 1) size = NAN;
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}
unsigned encode(SmallFloat format, double value) {
  auto [exponent_bits, fraction_bits, has_infinity] = format;
  unsigned sign = 1 << (exponent_bits + fraction_bits), nan = sign - 1, one = 1 << fraction_bits;
  if (std::isnan(value)) return nan;
  int lowest = 2 - (1 << (exponent_bits - 1)), exponent = std::clamp(ilogb(value), lowest, 1000);
  double bits = double(exponent - lowest) * one + nearbyint(ldexp(fabs(value), fraction_bits - exponent));
  return (std::signbit(value) ? sign : 0) | unsigned(std::min<double>(bits, has_infinity ? sign - one : nan - 1));
}

// How an element is stored, and the wider type in which it is reduced.
template <class S, class W>
struct Plain {
  using Stored = S;
  static W read(S value) { return value; }
  static S write(W value) { return S(value); }
};
template <class S, const SmallFloat& format>
struct Packed {
  using Stored = S;
  static double read(S bits) { return decode(format, bits); }
  static S write(double value) { return encode(format, value); }
};
template <class Use>
void with_type(int type, Use use) {
  switch (type) {
    case ncclInt8: return use(Plain<int8_t, __int128>());
    case ncclUint8: return use(Plain<uint8_t, __int128>());
    case ncclInt32: return use(Plain<int32_t, __int128>());
    case ncclUint32: return use(Plain<uint32_t, __int128>());
    case ncclInt64: return use(Plain<int64_t, __int128>());
    case ncclUint64: return use(Plain<uint64_t, __int128>());
    case ncclFloat16: return use(Packed<uint16_t, kHalf>());
    case ncclFloat32: return use(Plain<float, double>());
    case ncclFloat64: return use(Plain<double, double>());
    case ncclBfloat16: return use(Packed<uint16_t, kBfloat>());
    case 10: return use(Packed<uint8_t, kE4m3>());  // older headers have no names for these two
    case 11: return use(Packed<uint8_t, kE5m2>());
  }
}
size_t size_of(int type) {
  size_t size = 0;
  with_type(type, [&](auto element) { size = sizeof(typename decltype(element)::Stored); });
  return size;
}
template <class Element>
auto read_at(Element, const void* from, size_t offset) {
  typename Element::Stored value;
  memcpy(&value, static_cast<const char*>(from) + offset, sizeof value);
  return Element::read(value);
}
template <class Element, class Value>
void write_at(Element, void* to, size_t offset, Value value) {
  auto stored = Element::write(value);
  memcpy(static_cast<char*>(to) + offset, &stored, sizeof stored);
}

void multiply(std::string& bytes, int type, const void* scalar) {
  with_type(type, [&](auto element) {
    for (size_t at = 0, step = size_of(type); at < bytes.size(); at += step)
      write_at(element, bytes.data(), at, read_at(element, bytes.data(), at) * read_at(element, scalar, 0));
  });
}
void reduce(const std::vector<std::string>& parts, int type, ncclRedOp_t op, void* output) {
  with_type(type, [&](auto element) {
    for (size_t at = 0, step = size_of(type); at < parts[0].size(); at += step) {
      auto total = read_at(element, parts[0].data(), at);
      for (size_t rank = 1; rank < parts.size(); ++rank) {
        auto value = read_at(element, parts[rank].data(), at);
        total = op == ncclProd  ? total * value
                : op == ncclMax ? std::max(total, value)
                : op == ncclMin ? std::min(total, value)
                                : total + value;
      }
      write_at(element, output, at, op == ncclAvg ? total / int(parts.size()) : total);
    }
  });
}

// Messages between ranks. Those of one channel are matched in order.

enum Channel : int64_t { kCollectives, kSends, kReceives, kSplits, kChannels };
enum class Kind { kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast, kAllToAll, kGather, kScatter, kSend, kRecv };

struct Header { Channel channel; int64_t signature; Nanos start; size_t size; };
struct Message { int64_t signature; Nanos start; std::string payload; };

struct Peer {
  int socket = -1;  // none for the rank itself, or once the peer has gone
  bool gone = false;
  std::string unsent, unread;
  std::deque<Message> inbox[kChannels];

  void flush() {
    for (ssize_t sent; !unsent.empty(); unsent.erase(0, sent))
      if ((sent = send(socket, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL)) < 0) return;
  }
  void receive() {
    char buffer[1 << 16];
    ssize_t size;
    while ((size = recv(socket, buffer, sizeof buffer, MSG_DONTWAIT)) > 0) unread.append(buffer, size);
    if (size == 0 || errno != EAGAIN) hang_up();
    for (Header header; unread.size() >= sizeof header; unread.erase(0, sizeof header + header.size)) {
      memcpy(&header, unread.data(), sizeof header);
      if (unread.size() < sizeof header + header.size) break;
      inbox[header.channel].push_back({header.signature, header.start, unread.substr(sizeof header, header.size)});
    }
  }
  void hang_up() {
    if (socket >= 0) close(socket);
    socket = -1, gone = true, unsent.clear();
  }
};

// The factor of a pre-multiplied sum: a copy of it, or where it is on the device.
struct Factor { std::string copy; const void* on_device; };

// A communicator is never freed, since kernels and graphs may outlive it.
struct Comm {
  std::string id;
  int rank, device;
  bool blocking;
  std::vector<Peer> peers;
  long link_mbps = std::max(setting("CUDASIM_LINK_MBPS", 20000), 1L);
  bool over_network = setting("CUDASIM_NETWORK", 0);
  int wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  bool connected = false, finalized = false, closed = false;
  ncclResult_t error = ncclSuccess;
  bool aborted = false;
  Nanos alarm = kUnknown;  // when its thread must look at the kernels again
  Moment busy_until;       // its kernels run one at a time, whatever their streams
  int splits = 0, next_op = ncclNumOps;
  std::map<int, Factor> factors;

  int size() const { return peers.size(); }
  void wake() { if (wakeup >= 0) eventfd_write(wakeup, 1); }
  void wake_at(Nanos at) { if (at < alarm) alarm = at, wake(); }
  void post(int to, Channel channel, Message message) {
    Peer& peer = peers[to];
    if (to == rank) return peer.inbox[channel].push_back(std::move(message));
    if (peer.gone) return;
    Header header{channel, message.signature, message.start, message.payload.size()};
    peer.unsent.append(reinterpret_cast<char*>(&header), sizeof header).append(message.payload);
    peer.flush();
    if (!peer.unsent.empty()) wake();
  }
};
Comm& comm_of(ncclComm_t handle) { return *reinterpret_cast<Comm*>(handle); }
std::vector<Comm*>& all_comms() { static auto* all = new std::vector<Comm*>; return *all; }

// Kernels.

struct Call {
  Kind kind;
  const void* input;
  void* output;
  size_t count;
  int type;
  ncclRedOp_t op;
  int other;  // the root, or the peer
  Comm* comm;
  std::optional<Factor> factor = {};

  bool is_pairwise() const { return kind == Kind::kSend || kind == Kind::kRecv; }
  bool is_reduction() const { return kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kReduceScatter; }
  bool involves(int rank) const { return !is_pairwise() || rank == other; }
  size_t part_bytes() const { return count * size_of(type); }
  // What the ranks' calls must agree on.
  int64_t signature() const { return part_bytes() << 20 | (is_pairwise() ? 0 : other << 4 | int(kind)); }
  Channel sends_on() const { return !is_pairwise() ? kCollectives : kind == Kind::kSend ? kSends : kReceives; }
  Channel listens_on() const { return !is_pairwise() ? kCollectives : kind == Kind::kSend ? kReceives : kSends; }

  Nanos duration() const {
    bool whole = is_pairwise() || kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kBroadcast;
    return kLatency + part_bytes() * (whole ? 1 : comm->size()) * 1000 / comm->link_mbps;
  }
  // The part of this rank's input that the other rank needs, if any.
  std::string part_for(int rank) const {
    bool from_root = kind == Kind::kBroadcast || kind == Kind::kScatter;
    bool to_root = kind == Kind::kReduce || kind == Kind::kGather;
    bool divided = kind == Kind::kReduceScatter || kind == Kind::kAllToAll || kind == Kind::kScatter;
    if (kind == Kind::kRecv || (from_root && comm->rank != other) || (to_root && rank != other)) return {};
    if (!count || part_bytes() > kMostBytesMoved) return {};
    std::string part(static_cast<const char*>(input) + (divided ? rank * part_bytes() : 0), part_bytes());
    if (factor) multiply(part, type, factor->on_device ? factor->on_device : factor->copy.data());
    return part;
  }
  // The parts come in the order of their ranks.
  void write_output(const std::vector<std::string>& parts) const {
    if (is_reduction()) return reduce(parts, type, op, output);
    char* to = static_cast<char*>(output);
    for (const std::string& part : parts) to = std::copy(part.begin(), part.end(), to);
  }
};

// One run of a group of calls, as a `Task::Run`. It ends when all its calls have.
class Kernel {
 public:
  explicit Kernel(std::vector<Call> calls) : calls_(std::move(calls)) {}

  Nanos operator()(Nanos start) {
    for (const Call& call : calls_)
      if (call.comm->aborted || has_sticky_error(call.comm->device)) return std::max(start, now());
    for (const Call& call : calls_)
      if (call.comm->error != ncclSuccess) return kUnknown;
    if (!announced_) {
      if (!is_near(start)) return kUnknown;
      announce(start);
    }
    for (; matched_ < calls_.size(); ++matched_)
      if (!match(calls_[matched_])) return kUnknown;
    // A query may have said that it was still running, so it can't end in the past.
    return is_near(end_) ? std::max(end_, now()) : kUnknown;
  }

 private:
  bool is_near(Nanos moment) {
    if (moment - kLookahead <= now()) return true;
    calls_[0].comm->wake_at(moment - kLookahead);
    return false;
  }
  void announce(Nanos start) {
    for (const Call& call : calls_)
      for (int rank = 0; rank < call.comm->size(); ++rank)
        if (call.involves(rank)) call.comm->post(rank, call.sends_on(), {call.signature(), start, call.part_for(rank)});
    announced_ = true, end_ = start;
  }
  // Takes the peers' messages for the call, if all have come and they agree with it.
  bool match(const Call& call) {
    Comm& comm = *call.comm;
    std::vector<std::deque<Message>*> inboxes;
    bool complete = true;
    for (int rank = 0; rank < comm.size(); ++rank) {
      if (!call.involves(rank)) continue;
      Peer& peer = comm.peers[rank];
      auto& inbox = *inboxes.emplace_back(&peer.inbox[call.listens_on()]);
      if (inbox.empty() && peer.gone && comm.over_network) comm.error = ncclRemoteError;
      complete &= !inbox.empty() && inbox.front().signature == call.signature() && peer.unsent.empty();
    }
    if (!complete) return false;
    std::vector<std::string> parts;
    for (auto* inbox : inboxes) {
      end_ = std::max(end_, inbox->front().start);
      parts.push_back(std::move(inbox->front().payload));
      inbox->pop_front();
    }
    end_ += call.duration() - (matched_ ? kLatency : 0);
    call.write_output(parts);
    return true;
  }

  std::vector<Call> calls_;
  bool announced_ = false;
  size_t matched_ = 0;
  Nanos end_ = 0;
};

// Groups. A call outside any group is a group of one.

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Call> calls;
  std::vector<Stream*> streams;
  std::vector<Comm*> created;
};
thread_local Group group;

// The kernel waits for all of the group's streams, and holds them all.
void launch_kernel(Lock& lock, const std::vector<Call>& calls, const std::vector<Stream*>& streams) {
  Stream& first = *streams[0];
  if (!first.capture)
    for (Stream* stream : streams) first.busy_until.join(stream->busy_until);
  launch(lock, first, [calls](Moment& position) {
    for (const Call& call : calls) position.join(call.comm->busy_until);
    position = schedule({position}, Kernel(calls));
    for (const Call& call : calls) call.comm->busy_until = position;
    advance();
  });
  if (!first.capture)
    for (Stream* stream : streams) stream->busy_until.join(first.busy_until);
}
ncclResult_t state_of(Comm& comm) {
  if (comm.error != ncclSuccess || comm.aborted) return comm.error;
  return !comm.connected || (comm.finalized && comm.busy_until.get() > now()) ? ncclInProgress : ncclSuccess;
}
ncclResult_t end_group(Lock& lock) {
  if (group.depth) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.error != ncclSuccess) return ended.error;
  for (Comm* comm : ended.created)
    while (comm->blocking && state_of(*comm) == ncclInProgress) wait_for_change(lock);
  for (Comm* comm : ended.created)
    if (state_of(*comm) != ncclSuccess) return state_of(*comm);
  if (!ended.calls.empty()) launch_kernel(lock, ended.calls, ended.streams);
  return ncclSuccess;
}

ncclResult_t check(const Call& call) {
  const Comm* comm = call.comm;
  if (!comm || !size_of(call.type) || call.other < 0 || call.other >= comm->size()) return ncclInvalidArgument;
  if (call.op >= ncclNumOps && !comm->factors.count(call.op)) return ncclInvalidArgument;
  if (!comm->connected || comm->finalized || comm->closed) return ncclInvalidUsage;
  return has_sticky_error(comm->device) ? ncclUnhandledCudaError : comm->error;
}
ncclResult_t submit(Kind kind, const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                    int other, ncclComm_t comm, cudaStream_t stream) {
  Lock lock(driver_lock());
  Call call{kind, input, output, count, type, op, other, reinterpret_cast<Comm*>(comm)};
  if (ncclResult_t error = check(call)) return group.depth ? group.error = error : error;
  if (op >= ncclNumOps) call.factor = call.comm->factors[op];
  if (!count && !call.is_pairwise()) return ncclSuccess;
  group.calls.push_back(call), group.streams.push_back(&stream_of(stream));
  return end_group(lock);
}

// A communicator's thread.

sockaddr_un address_of(const Comm& comm, int rank) {
  sockaddr_un address{AF_UNIX};  // an abstract name, so that a killed job leaves no file
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "cudasim-%zx-%d", std::hash<std::string>()(comm.id), rank);
  return address;
}
int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }
// Sleeps without the lock until a descriptor is ready, the communicator is woken, or the deadline comes.
void sleep_on(Lock& lock, Comm& comm, std::vector<pollfd> watched, Nanos deadline) {
  watched.push_back({comm.wakeup, POLLIN});
  Nanos left = std::max<Nanos>(deadline - now(), 0);
  timespec timeout{left / 1000000000, left % 1000000000};
  lock.unlock();
  ppoll(watched.data(), watched.size(), deadline == kUnknown ? nullptr : &timeout, nullptr);
  lock.lock();
  eventfd_t count;
  eventfd_read(comm.wakeup, &count);
}
// Each rank calls the lower ranks and says who it is, then takes the calls of the higher ones.
bool connect_ranks(Lock& lock, Comm& comm, int listener) {
  sockaddr_un address = address_of(comm, comm.rank);
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) || listen(listener, comm.size())) return false;
  for (int rank = 0; rank < comm.rank; ++rank) {
    int socket = comm.peers[rank].socket = new_socket();
    address = address_of(comm, rank);
    while (connect(socket, reinterpret_cast<sockaddr*>(&address), sizeof address)) {
      if (errno != ECONNREFUSED || comm.closed) return false;
      sleep_on(lock, comm, {}, now() + 5000000);
    }
    if (send(socket, &comm.rank, sizeof comm.rank, MSG_NOSIGNAL) < 0) return false;
  }
  for (int missing = comm.size() - comm.rank - 1; missing;) {
    sleep_on(lock, comm, {{listener, POLLIN}}, kUnknown);
    if (comm.closed) return false;
    int rank = -1, socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (socket < 0 && errno == EAGAIN) continue;
    lock.unlock(), recv(socket, &rank, sizeof rank, MSG_WAITALL), lock.lock();
    if (rank <= comm.rank || rank >= comm.size()) return close(socket), false;
    comm.peers[rank].socket = socket, --missing;
  }
  return true;
}
void serve(Comm& comm) {
  Lock lock(driver_lock());
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  comm.connected = connect_ranks(lock, comm, listener);
  close(listener);
  if (!comm.connected && !comm.closed) comm.error = ncclSystemError;
  while (comm.connected && !comm.closed) {
    for (Peer& peer : comm.peers)
      if (peer.socket >= 0) peer.flush(), peer.receive();
    if (comm.alarm <= now()) comm.alarm = kUnknown;
    advance();
    std::vector<pollfd> watched;
    for (Peer& peer : comm.peers) watched.push_back({peer.socket, short(POLLIN | (peer.unsent.empty() ? 0 : POLLOUT))});
    sleep_on(lock, comm, watched, comm.alarm);
  }
  for (Peer& peer : comm.peers) peer.hang_up();
  close(std::exchange(comm.wakeup, -1));
  advance();
}

// Communicators.

ncclResult_t create(Lock& lock, ncclComm_t* handle, std::string id, int size, int rank, int device, bool blocking) {
  if (rank < 0 || rank >= size) return ncclInvalidArgument;
  Comm* comm = new Comm{std::move(id), rank, device, blocking, std::vector<Peer>(size)};
  *handle = reinterpret_cast<ncclComm_t>(comm);
  all_comms().push_back(comm), group.created.push_back(comm);
  sigset_t all, before;  // the thread must take none of the program's signals
  sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(serve, std::ref(*comm)).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return end_group(lock);
}
bool is_blocking(const ncclConfig_t* config, bool fallback) {
  bool chosen = config && config->blocking != NCCL_CONFIG_UNDEF_INT;
  return setting("NCCL_COMM_BLOCKING", chosen ? config->blocking : fallback);
}
void abort_kernels(Comm& comm) {
  comm.aborted = true;
  advance();
}

}  // namespace

extern "C" {

// A control for tests.
void cudasim_nccl_fail(int error) {
  Lock lock(driver_lock());
  for (Comm* comm : all_comms()) comm->error = ncclResult_t(error);
  advance();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%ld", gettid(), now());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  int device;
  cudaGetDevice(&device), cudaSetDevice(device);
  Lock lock(driver_lock());
  return create(lock, comm, {id.internal, sizeof id.internal}, size, rank, device, is_blocking(config, true));
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id), ncclGroupStart();
  for (int rank = 0; rank < size; ++rank) {
    Lock lock(driver_lock());
    create(lock, comms + rank, id.internal, size, rank, devices ? devices[rank] : rank, true);
  }
  return ncclGroupEnd();
}
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  Lock lock(driver_lock());
  Comm& parent = comm_of(handle);
  *child = nullptr;
  for (int rank = 0; rank < parent.size(); ++rank) parent.post(rank, kSplits, {color, 0, std::to_string(key)});
  std::set<std::pair<int, int>> members;  // by key, then by rank in the parent
  for (int rank = 0; rank < parent.size(); ++rank) {
    auto& inbox = parent.peers[rank].inbox[kSplits];
    while (inbox.empty() && !parent.peers[rank].gone) wait_for_change(lock);
    if (inbox.empty()) return ncclRemoteError;
    if (inbox.front().signature == color) members.insert({std::stoi(inbox.front().payload), rank});
    inbox.pop_front();
  }
  std::string id = parent.id + "/" + std::to_string(++parent.splits) + "/" + std::to_string(color);
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int rank = std::distance(members.begin(), members.find({key, parent.rank}));
  return create(lock, child, id, members.size(), rank, parent.device, is_blocking(config, parent.blocking));
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Lock lock(driver_lock());
  Comm& comm = comm_of(handle);
  comm.finalized = true;
  if (comm.blocking) wait_for(lock, comm.busy_until);
  return state_of(comm);
}
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Lock lock(driver_lock());
  Comm& comm = comm_of(handle);
  wait_for(lock, comm.busy_until);
  comm.closed = true, comm.wake();
  return ncclSuccess;
}
ncclResult_t ncclCommRevoke(ncclComm_t handle, int) {
  Lock lock(driver_lock());
  if (handle) abort_kernels(comm_of(handle));
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Lock lock(driver_lock());
  Comm& comm = comm_of(handle);
  comm.closed = true, comm.wake();
  abort_kernels(comm);
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!comm) return ncclInvalidArgument;
  Lock lock(driver_lock());
  *state = state_of(comm_of(comm));
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { *size = comm_of(comm).size(); return ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { *rank = comm_of(comm).rank; return ncclSuccess; }
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) { *device = comm_of(comm).device; return ncclSuccess; }
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) { *handle = buffer; return ncclSuccess; }
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclMemAlloc(void** p, size_t size) { return cudaMalloc(p, size) ? ncclUnhandledCudaError : ncclSuccess; }
ncclResult_t ncclMemFree(void* p) { return cudaFree(p) ? ncclUnhandledCudaError : ncclSuccess; }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle) {
  Lock lock(driver_lock());
  Comm& comm = comm_of(handle);
  *op = ncclRedOp_t(comm.next_op++);
  comm.factors[*op] = residence == ncclScalarDevice ? Factor{{}, scalar}
                                                    : Factor{{static_cast<char*>(scalar), size_of(type)}, nullptr};
  return ncclSuccess;
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  Lock lock(driver_lock());
  return comm_of(comm).factors.erase(op) ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclGroupStart() { ++group.depth; return ncclSuccess; }
ncclResult_t ncclGroupEnd() {
  if (!group.depth) return ncclInvalidUsage;
  Lock lock(driver_lock());
  --group.depth;
  return end_group(lock);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t n, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t s) {
  return submit(Kind::kAllReduce, in, out, n, type, op, 0, comm, s);
}
ncclResult_t ncclReduce(const void* in, void* out, size_t n, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t s) {
  return submit(Kind::kReduce, in, out, n, type, op, root, comm, s);
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t n, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t s) {
  return submit(Kind::kReduceScatter, in, out, n, type, op, 0, comm, s);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t n, ncclDataType_t type, ncclComm_t comm, cudaStream_t s) {
  return submit(Kind::kAllGather, in, out, n, type, ncclSum, 0, comm, s);
}
ncclResult_t ncclAlltoAll(const void* in, void* out, size_t n, ncclDataType_t type, ncclComm_t comm, cudaStream_t s) {
  return submit(Kind::kAllToAll, in, out, n, type, ncclSum, 0, comm, s);
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t n, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t s) {
  return submit(Kind::kBroadcast, in, out, n, type, ncclSum, root, comm, s);
}
ncclResult_t ncclBcast(void* buffer, size_t n, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t s) {
  return ncclBroadcast(buffer, buffer, n, type, root, comm, s);
}
ncclResult_t ncclGather(const void* in, void* out, size_t n, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t s) {
  return submit(Kind::kGather, in, out, n, type, ncclSum, root, comm, s);
}
ncclResult_t ncclScatter(const void* in, void* out, size_t n, ncclDataType_t type, int root, ncclComm_t comm,
                         cudaStream_t s) {
  return submit(Kind::kScatter, in, out, n, type, ncclSum, root, comm, s);
}
ncclResult_t ncclSend(const void* in, size_t n, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t s) {
  return submit(Kind::kSend, in, nullptr, n, type, ncclSum, peer, comm, s);
}
ncclResult_t ncclRecv(void* out, size_t n, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t s) {
  return submit(Kind::kRecv, nullptr, out, n, type, ncclSum, peer, comm, s);
}

// The two macros below declare functions under other C++ names, so that they build with any version of nccl.h.

// Newer versions have a variant of each collective with one more argument, for tuning, which is ignored.
#define WITH_CONFIG(name) decltype(name) name##_config asm(#name "Config") __attribute__((alias(#name)))
WITH_CONFIG(ncclAllReduce);
WITH_CONFIG(ncclReduce);
WITH_CONFIG(ncclReduceScatter);
WITH_CONFIG(ncclAllGather);
WITH_CONFIG(ncclAlltoAll);
WITH_CONFIG(ncclBroadcast);
WITH_CONFIG(ncclGather);
WITH_CONFIG(ncclScatter);

// These fail, because NVIDIA's own would take a simulated communicator for theirs and crash.
#define UNSUPPORTED(name)                                \
  ncclResult_t name##_unsupported() asm(#name);          \
  ncclResult_t name##_unsupported() {                    \
    fputs("cudasim: " #name " is not simulated\n", stderr); \
    return ncclInvalidUsage;                             \
  }
UNSUPPORTED(ncclCommGetUniqueId)
UNSUPPORTED(ncclCommGrow)
UNSUPPORTED(ncclCommShrink)
UNSUPPORTED(ncclCommMemStats)
UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommWindowRegister)
UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclGroupSimulateEnd)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)

}  // extern "C"
