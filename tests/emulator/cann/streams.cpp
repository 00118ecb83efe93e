// Streams and events. Each stream is a thread that runs its tasks in order and as late as it may: when something waits
// for one, or when it has been queued for EMULATED_NPU_LAG_MS. So a missing wait reads what has not been written yet.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "emulator.h"

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using namespace std::chrono_literals;

constexpr int kAiCoreException = 507015;

struct Task {
  // Counts through all streams.
  uint64_t ticket;
  Clock::time_point queued_at;
  // Returns an error, or nothing.
  std::function<std::string()> work;
};

struct Stream {
  std::deque<Task> tasks;
  // The tickets of the last task that is queued, waited for and done.
  uint64_t queued = 0, wanted = 0, done = 0;
  // When a device without the lag would have come this far. Events take their times from it.
  Clock::time_point clock;
  std::condition_variable changed;
};

// A place in a stream.
struct Mark {
  Stream* stream = nullptr;
  uint64_t ticket = 0;

  bool is_reached() const { return !stream || stream->done >= ticket; }
};

struct Event {
  bool is_timed;
  Mark mark;
  std::shared_ptr<Clock::time_point> time;
};

// Never destroyed, since the streams' threads outlive the statics.
auto& mutex = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& streams = *new std::vector<Stream*>{new Stream};
// As after an exception on an AI Core, a device that has failed runs nothing more.
auto& failure = *new std::string;
bool is_finalized = false;
uint64_t last_ticket = 0, last_awaited = 0;

Stream* stream_of(aclrtStream handle) { return handle ? static_cast<Stream*>(handle) : streams[0]; }

void serve(Stream* stream) {
  Lock lock(mutex);
  while (true) {
    stream->changed.wait(lock, [&] { return !stream->tasks.empty() && !is_finalized; });
    const Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    const auto lag = std::stoi(setting("EMULATED_NPU_LAG_MS", "100")) * 1ms;
    stream->changed.wait_until(lock, task.queued_at + lag, [&] { return stream->wanted >= task.ticket; });
    stream->clock = std::max(stream->clock, task.queued_at);
    if (failure.empty() && !is_finalized) {
      lock.unlock();
      const std::string error = task.work();
      lock.lock();
      if (failure.empty()) failure = error;
    }
    stream->done = task.ticket;
    if (task.ticket <= stream->wanted) progress.notify_all();
  }
}

Mark queue(Stream* stream, std::function<std::string()> work) {
  const Lock lock(mutex);
  if (stream->queued == 0) std::thread(serve, stream).detach();
  stream->queued = ++last_ticket;
  stream->tasks.push_back({stream->queued, Clock::now(), std::move(work)});
  if (stream->tasks.size() == 1) stream->changed.notify_one();
  return {stream, stream->queued};
}

// Work whose time counts on the stream's clock.
Mark queue_timed(Stream* stream, std::function<std::string()> work) {
  return queue(stream, [stream, work = std::move(work)] {
    const Clock::time_point start = Clock::now();
    const std::string error = work();
    stream->clock += Clock::now() - start;
    return error;
  });
}

void reach(const std::vector<Mark>& marks) {
  Lock lock(mutex);
  for (const Mark& mark : marks) {
    if (mark.is_reached()) continue;
    mark.stream->wanted = std::max(mark.stream->wanted, mark.ticket);
    mark.stream->changed.notify_one();
  }
  for (const Mark& mark : marks) progress.wait(lock, [&] { return mark.is_reached() || is_finalized; });
}

aclError hold_host(const std::vector<Mark>& marks) {
  without_gil([&] { reach(marks); });
  const Lock lock(mutex);
  const uint64_t earlier = last_awaited;
  for (const Mark& mark : marks) last_awaited = std::max(last_awaited, mark.ticket);
  // A wait for work that an earlier wait has covered holds nobody up.
  if (last_awaited > earlier) record(json_list({json("wait")}));
  return failure.empty() ? 0 : fail(kAiCoreException, failure);
}

Mark end_of(Stream* stream) {
  const Lock lock(mutex);
  return {stream, stream->queued};
}

Event copy_of(aclrtEvent event) {
  const Lock lock(mutex);
  return *static_cast<Event*>(event);
}

bool is_reached(const Mark& mark) {
  const Lock lock(mutex);
  return mark.is_reached();
}

// Only a training step has timed events, so their faults spare the checks before it.
std::string faults_of_a_step() {
  return emulator_strikes("EMULATED_NPU_BROKEN_DEVICE") ? "EZ9999: Inner Error! The AI Core task has failed." : "";
}

}  // namespace

int launch(const std::string& call, aclrtStream stream) {
  record(call, stream);
  // The call meets the faults of the device that launched it.
  aclrtContext context = nullptr;
  aclrtGetCurrentContext(&context);
  queue_timed(stream_of(stream), [call, context] {
    if (context) aclrtSetCurrentContext(context);
    return run_on_chip(call);
  });
  return 0;
}

extern "C" {

aclError aclrtCreateStream(aclrtStream* stream) {
  const Lock lock(mutex);
  *stream = streams.emplace_back(new Stream);
  return 0;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }

aclError aclrtStreamGetId(aclrtStream stream, int32_t* id) {
  const Lock lock(mutex);
  *id = std::ranges::find(streams, stream_of(stream)) - streams.begin();
  return 0;
}

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  *status = is_reached(end_of(stream_of(stream))) ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  return 0;
}

aclError aclrtSynchronizeStream(aclrtStream stream) { return hold_host({end_of(stream_of(stream))}); }
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) { return aclrtSynchronizeStream(stream); }

aclError aclrtSynchronizeDevice() {
  std::vector<Mark> ends;
  {
    const Lock lock(mutex);
    for (Stream* stream : streams) ends.push_back({stream, stream->queued});
  }
  return hold_host(ends);
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

// Python ends next, so no task may start any more.
aclError aclFinalize() {
  const Lock lock(mutex);
  is_finalized = true;
  progress.notify_all();
  return 0;
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flags) {
  *event = new Event{.is_timed = (flags & ACL_EVENT_TIME_LINE) != 0};
  return 0;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flags) { return aclrtCreateEventWithFlag(event, flags); }

aclError aclrtDestroyEvent(aclrtEvent event) {
  delete static_cast<Event*>(event);
  return 0;
}

aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream_handle) {
  record(json_list({json("event"), json(handle)}), stream_handle);
  Event* event = static_cast<Event*>(handle);
  Stream* stream = stream_of(stream_handle);
  if (event->is_timed) queue_timed(stream, faults_of_a_step);
  const auto time = std::make_shared<Clock::time_point>();
  const Mark mark = queue(stream, [stream, time] {
    *time = stream->clock;
    return "";
  });
  const Lock lock(mutex);
  event->mark = mark;
  event->time = time;
  return 0;
}

aclError aclrtStreamWaitEvent(aclrtStream handle, aclrtEvent event) {
  record(json_list({json("after event"), json(event)}), handle);
  Stream* stream = stream_of(handle);
  queue(stream, [stream, event = copy_of(event)] {
    reach({event.mark});
    if (event.time) stream->clock = std::max(stream->clock, *event.time);
    return "";
  });
  return 0;
}

aclError aclrtSynchronizeEvent(aclrtEvent event) { return hold_host({copy_of(event).mark}); }

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  *status = is_reached(copy_of(event).mark) ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  return 0;
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent first, aclrtEvent second) {
  const Event start = copy_of(first), end = copy_of(second);
  if (!start.time || !end.time || !is_reached(start.mark) || !is_reached(end.mark)) {
    return fail(ACL_ERROR_INVALID_PARAM, "One of the events has not happened yet.");
  }
  *milliseconds = (*end.time - *start.time) / 1.0ms;
  return 0;
}

// The source is read when the copy runs, which is what exposes a pinned buffer that is refilled too early.
aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  if (bytes > room) return fail(ACL_ERROR_INVALID_PARAM, "The copy does not fit.");
  record(json_list({json("copy"), json(int64_t{kind}), json(int64_t(bytes))}), stream);
  queue_timed(stream_of(stream), [=] {
    memmove(to, from, bytes);
    return "";
  });
  return 0;
}

aclError aclrtMemsetAsync(void* to, size_t, int32_t value, size_t bytes, aclrtStream stream) {
  queue_timed(stream_of(stream), [=] {
    memset(to, value, bytes);
    return "";
  });
  return 0;
}
}
