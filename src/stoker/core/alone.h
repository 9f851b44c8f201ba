#pragma once

namespace stoker {

/// While it lives, torch's ops on this thread get no helpers. torch's own setting is for the whole
/// process.
class [[nodiscard]] WorkAlone {
 public:
  WorkAlone();
  ~WorkAlone();
  WorkAlone(const WorkAlone&) = delete;
  WorkAlone& operator=(const WorkAlone&) = delete;

 private:
  int threads_;
};

}  // namespace stoker
