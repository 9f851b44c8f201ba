#include "stoker/distributed/comm/world.h"

#include <c10/util/Exception.h>
#include <c10/util/env.h>
#include <dlfcn.h>

#include <filesystem>
#include <map>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "stoker/hardware/gpu.h"
#include "stoker/hardware/launcher.h"

namespace stoker::distributed {
namespace {

using Clock = std::chrono::steady_clock;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

struct Job {
  StorePtr given;
  int rank = 0;
  int size = 1;
  StorePtr own;  ///< Kept to the end, since rank 0 may be serving it.
  std::map<c10::DeviceType, MakeBackend> backends;
};

Job& job() {
  static Job& only = *new Job;
  return only;
}

/// A launcher that sets RANK, such as torchrun under srun, or a process group of other ranks, has
/// started this process itself.
std::optional<SlurmTask> slurm_task() {
  if (number_in("RANK")) return std::nullopt;
  const std::optional<SlurmTask> task = task_from_environment();
  const bool is_other = task && job().given && job().size != task->ranks;
  return is_other ? std::nullopt : task;
}

StorePtr store_of_job(Timeout timeout) {
  if (job().given) return job().given;
  if (job().own) return job().own;
  std::optional<std::string> host = c10::utils::get_env("MASTER_ADDR");
  std::optional<int64_t> port = number_in("MASTER_PORT");
  if (const std::optional<SlurmTask> task = slurm_task()) {
    if (!host) host = task->first_host;
    if (!port) port = task->port;
    TORCH_CHECK_VALUE(host && port, "this is task ", task->rank, " of ", task->ranks,
                      " that srun has started, but SLURM does not say where they can meet; set "
                      "MASTER_ADDR and MASTER_PORT, or distributed=False to train each by itself");
  }
  TORCH_CHECK_VALUE(host && port && rank() < world_size(), "RANK is ", rank(),
                    " and WORLD_SIZE is ", world_size(),
                    ", which needs a smaller rank, MASTER_ADDR and MASTER_PORT; start the "
                    "program with torchrun, or set distributed=False");
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(*port);
  options.isServer = rank() == 0 && c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.timeout = timeout;
  options.multiTenant = true;
  return job().own = c10::make_intrusive<c10d::TCPStore>(*host, options);
}

/// From the library beside this one, if the build made it.
void offer_nccl() {
  Dl_info own{};
  if (dladdr(reinterpret_cast<void*>(&job), &own) == 0) return;
  const auto path = std::filesystem::path(own.dli_fname).replace_filename("libstoker_nccl.so");
  void* const library = dlopen(path.c_str(), RTLD_LAZY);
  void* const offer = library ? dlsym(library, "stoker_offer_nccl") : nullptr;
  if (offer) reinterpret_cast<void (*)()>(offer)();
}

std::string random_word() {
  std::random_device device;
  return c10::str(device(), '-', device());
}

std::string ranks_text(const std::vector<int64_t>& ranks) {
  return c10::str(ranks.size() == 1 ? "rank " : "ranks ", c10::Join(", ", ranks));
}

/// Calls `is_there` for each rank until it has been true for all, and returns those left.
std::vector<int64_t> await_ranks(std::vector<int64_t> ranks, Timeout timeout,
                                 c10::function_ref<bool(int64_t)> is_there) {
  const Clock::time_point end = Clock::now() + timeout;
  for (std::erase_if(ranks, is_there); !ranks.empty() && Clock::now() < end;
       std::erase_if(ranks, is_there)) {
    std::this_thread::sleep_for(Timeout(5));
  }
  return ranks;
}

std::vector<int64_t> others_than(int64_t rank, int64_t size) {
  std::vector<int64_t> others(size);
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, rank);
  return others;
}

/// torchrun's store outlives a restart, and its restart count may differ between machines. So each
/// rank asks under a fresh name, and rank 0 answers with a prefix that has never been used.
std::string agree_on_prefix(c10d::Store& store, int64_t rank, int64_t size, Timeout timeout) {
  const auto key = [](const auto&... parts) { return c10::str("stoker/", parts...); };
  const std::string mine = random_word();
  if (rank != 0) {
    store.set(key("asks/", rank), mine);
    const auto is_answered = [&](int64_t /*rank*/) { return store.check({key("answer/", mine)}); };
    TORCH_CHECK_WITH(DistError, await_ranks({0}, timeout, is_answered).empty(), "rank ", rank,
                     " waited ", timeout.count() / 1000, " s for rank 0 to make its Accelerator");
    const std::string prefix = store.get_to_str(key("answer/", mine));
    store.set(key(prefix, "/has/", rank), mine);
    return key(prefix);
  }
  const std::vector<int64_t> absent =
      await_ranks(others_than(0, size), timeout, [&](int64_t other) {
        if (store.check({key(mine, "/has/", other)})) return true;
        if (store.check({key("asks/", other)})) {
          store.set(key("answer/", store.get_to_str(key("asks/", other))), mine);
        }
        return false;
      });
  TORCH_CHECK_WITH(DistError, absent.empty(), "rank 0 waited ", timeout.count() / 1000, " s for ",
                   ranks_text(absent),
                   " to make an Accelerator; every rank must make the same ones");
  return key(mine);
}

}  // namespace

void use_store(StorePtr store, int rank, int size) {
  job().given = std::move(store);
  job().rank = rank;
  job().size = size;
}

void forget_store() { job().given.reset(); }

void use_backend(c10::DeviceType type, MakeBackend make) { job().backends[type] = std::move(make); }

bool is_launched() { return number_in("RANK") || slurm_task(); }

int64_t rank() {
  if (job().given) return job().rank;
  const std::optional<SlurmTask> task = slurm_task();
  return task ? task->rank : number_in("RANK").value_or(0);
}

int64_t world_size() {
  if (job().given) return job().size;
  if (const std::optional<SlurmTask> task = slurm_task()) return task->ranks;
  return number_in("RANK") ? number_in("WORLD_SIZE").value_or(1) : 1;
}

std::optional<int64_t> local_rank() {
  const std::optional<int64_t> given = number_in("LOCAL_RANK");
  const std::optional<SlurmTask> task = slurm_task();
  if (given || !task) return given;
  return gpu_count() == 1 ? 0 : task->local_rank;  // srun may show each task only its own GPU.
}

int64_t local_world_size() {
  return slurm_task() || number_in("LOCAL_WORLD_SIZE") ? launched_on_machine() : 1;
}

Session::Session(Timeout timeout)
    : rank_(distributed::rank()), size_(world_size()), timeout_(timeout) {
  const StorePtr store = store_of_job(timeout);
  store_ =
      c10::make_intrusive<c10d::PrefixStore>(agree_on_prefix(*store, rank_, size_, timeout), store);
}

Session::~Session() = default;

std::vector<int64_t> Session::all_ranks() const { return others_than(-1, size_); }

c10::intrusive_ptr<c10d::Backend> Session::connect(const std::string& name,
                                                   const std::vector<int64_t>& members,
                                                   c10::Device device) const {
  if (device.is_cuda() && !job().backends.contains(c10::kCUDA)) offer_nccl();
  const auto found = job().backends.find(device.type());
  if (found == job().backends.end() && device.is_cuda()) {
    TORCH_WARN_ONCE(
        "Stoker sends GPU tensors through Gloo, which is slow. Build Stoker with nvcc and "
        "torch's package from PyPI, or give NCCL to stoker::distributed::use_backend.");
  }
  const MakeBackend make = found == job().backends.end() ? &make_gloo : found->second;
  auto backend =
      make(c10::make_intrusive<c10d::PrefixStore>(c10::str(name, '/', members[0]), store_),
           static_cast<int>(std::ranges::find(members, rank_) - members.begin()),
           static_cast<int>(members.size()), timeout_);
  // The NCCL backend of torch 2.16 connects only when it is given its device.
  if (backend->getBackendName() == "nccl2" && !backend->getBoundDeviceId())
    backend->setBoundDeviceId(device);
  return backend;
}

void Session::fail(const std::string& doing, const std::string& cause) const {
  has_failed_ = true;
  std::string blame;
  try {
    store_->set(c10::str("failed/", rank_), doing);
    const std::vector<int64_t> silent =
        await_ranks(others_than(rank_, size_), std::min(timeout_, Timeout(2000)),
                    [&](int64_t other) { return store_->check({c10::str("failed/", other)}); });
    blame = silent.empty() ? "Every rank was waiting, so they do not do the same things in turn"
                           : "There is no word from " + ranks_text(silent) +
                                 ", so look there for a crash or a hang";
  } catch (const std::exception&) {
    blame = "The job's store is gone too, so look for a crash of rank 0 or its machine";
  }
  C10_THROW_ERROR(DistError,
                  c10::str("rank ", rank_, " failed in ", doing, " after ", updates.load(),
                           " updates. ", blame, ". distributed_timeout is ",
                           static_cast<double>(timeout_.count()) / 1000, " s. ", cause));
}

}  // namespace stoker::distributed
