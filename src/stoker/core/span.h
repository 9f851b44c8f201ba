#pragma once

#include <memory>
#include <typeinfo>

namespace at {
struct RecordFunction;
}

namespace stoker {

/// Names its own lifetime in the trace of torch's profiler. It does nothing while none runs.
class Span {
 public:
  explicit Span(const char* name);
  explicit Span(const std::type_info& kernel);
  ~Span();
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

/// The parts of a step, as a trace names them.
namespace phase {
inline constexpr const char* kWaitForData = "stoker::wait_for_data";
inline constexpr const char* kMoveBatch = "stoker::move_batch";
inline constexpr const char* kForward = "stoker::forward";
inline constexpr const char* kBackward = "stoker::backward";
inline constexpr const char* kReduce = "stoker::reduce";
inline constexpr const char* kUpdate = "stoker::update";
inline constexpr const char* kSave = "stoker::save";
}  // namespace phase

}  // namespace stoker
