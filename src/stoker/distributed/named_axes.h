#pragma once

// The axes that a dimension of each meaning is usually split over, as a PartitionSpec's text.

namespace stoker::distributed {

inline constexpr const char* kBatch = "dp+fsdp+ep";
inline constexpr const char* kLength = "sp";
inline constexpr const char* kEmbed = "fsdp";
inline constexpr const char* kHead = "tp";
inline constexpr const char* kKvHead = "tp";
inline constexpr const char* kMlp = "tp";
inline constexpr const char* kVocab = "tp";
inline constexpr const char* kExpert = "ep";

/// A spec that keeps a tensor whole on every axis.
inline constexpr const char* kReplicated = "None";

}  // namespace stoker::distributed
