#include "stoker/optim/libtorch_archive.h"

#include <torch/serialize/archive.h>

#include <sstream>

#include "stoker/core/overloaded.h"

namespace stoker::optim {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

State read(InputArchive& archive) {
  State::Dict entries;
  for (const std::string& key : archive.keys()) {
    InputArchive inner;
    c10::IValue value;
    if (archive.try_read(key, inner)) {
      entries.emplace_back(key, read(inner));
    } else if (archive.try_read(key, value)) {
      entries.emplace_back(key, from_ivalue(key, value));
    }
  }
  return entries;
}

void write(const State& state, OutputArchive& archive) {
  for (const auto& [key, entry] : state.dict()) {
    if (!entry.as<State::Dict>()) {
      archive.write(key, to_ivalue(entry));
      continue;
    }
    OutputArchive inner(archive.compilation_unit());
    write(entry, inner);
    archive.write(key, inner);
  }
}

InputArchive reopened(OutputArchive& written, std::optional<at::Device> device) {
  std::stringstream bytes;
  written.save_to(bytes);
  InputArchive archive;
  archive.load_from(bytes, device);
  return archive;
}

}  // namespace

State from_ivalue(const std::string& key, const c10::IValue& value) {
  if (value.isNone()) return {};
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isTensor()) return value.toTensor();
  TORCH_CHECK_VALUE(value.isTuple(), "the optimizer saves '", key, "' as a ", value.tagKind(),
                    ", which a checkpoint cannot hold; save it as a tensor or a tuple");
  State::List entries;
  for (const c10::IValue& entry : value.toTupleRef().elements()) {
    entries.push_back(from_ivalue(key, entry));
  }
  return entries;
}

c10::IValue to_ivalue(const State& state) {
  return std::visit(
      Overloaded{[](const auto& plain) { return c10::IValue(plain); },
                 [](std::monostate /*none*/) { return c10::IValue(); },
                 [&](const State::Dict& /*dict*/) { return c10::IValue(state.number()); },
                 [](const State::List& list) -> c10::IValue {
                   std::vector<c10::IValue> entries;
                   entries.reserve(list.size());
                   for (const State& entry : list) entries.push_back(to_ivalue(entry));
                   return c10::ivalue::Tuple::create(std::move(entries));
                 }},
      state.value());
}

State archived_state(const torch::optim::Optimizer& optimizer) {
  OutputArchive written(std::make_shared<torch::jit::CompilationUnit>());
  optimizer.save(written);
  InputArchive archive = reopened(written, at::Device(at::kCPU));
  return read(archive);
}

void load_archived_state(torch::optim::Optimizer& optimizer, const State& state,
                         at::Device device) {
  OutputArchive written(std::make_shared<torch::jit::CompilationUnit>());
  write(state, written);
  InputArchive archive = reopened(written, device);
  optimizer.load(archive);
}

}  // namespace stoker::optim
