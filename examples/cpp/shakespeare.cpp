// examples/python/shakespeare.py, in C++. Each takes the other's weights, given a text in ASCII.
//
//   shakespeare --text FILE [--updates 2000] [--load WEIGHTS] [--save WEIGHTS] [--plain]

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <chrono>

#include "gpt.h"

namespace example {
namespace {

constexpr int64_t kBatch = 12;

struct Run {
  std::string text;
  int64_t updates = 2000;
  std::optional<std::string> load;
  std::optional<std::string> save;
  bool plain = false;

  static const stoker::OptionTable<Run>& options() {
    static const stoker::OptionTable<Run> table{{"text", &Run::text},
                                                {"updates", &Run::updates, stoker::at_least(1)},
                                                {"load", &Run::load},
                                                {"save", &Run::save},
                                                {"plain", &Run::plain}};
    return table;
  }
};

double held_out_loss(Gpt& model, const Tensor& ids) {
  const torch::NoGradGuard no_grad;
  const Tensor rows = ids.unfold(0, kContext + 1, kContext).to(model.positions.device());
  double total = 0;
  for (const Tensor& part : rows.split(64)) {
    total += model.loss({part.slice(1, 0, kContext), part.slice(1, 1)}).item<double>() *
             static_cast<double>(part.size(0));
  }
  return total / static_cast<double>(rows.size(0));
}

void train(Gpt& model, const Tensor& ids, const Run& run) {
  torch::optim::AdamW optimizer(model.parameters(),
                                torch::optim::AdamWOptions(1e-3).betas({0.9, 0.99}));
  auto schedule =
      stoker::get_scheduler("cosine", optimizer, run.updates / 20, run.updates, 1e-3, 1e-4);
  if (!run.plain) {
    stoker::Accelerator accelerator(model, optimizer, {}, {.scheduler = schedule});
    for (int64_t update = 0; update < run.updates; ++update) {
      accelerator.step(random_batch(ids, kBatch),
                       [&](const stoker::Tree& batch) { return model.loss(batch); });
    }
    return accelerator.flush();
  }
  for (int64_t update = 0; update < run.updates; ++update) {
    model.loss(random_batch(ids, kBatch)).backward();
    nn::utils::clip_grad_norm_(model.parameters(), 1.0);
    optimizer.step();
    optimizer.zero_grad();
    schedule.step();
  }
}

bool run_with(int argc, char** argv) {
  Run run;
  if (!stoker::ArgumentParser().add(run).parse(argc, argv)) return true;
  TORCH_CHECK(!run.text.empty(), "give the text's file as --text");
  torch::manual_seed(0);
  const auto [alphabet, ids] =
      torch::_unique(read_bytes(run.text), /*sorted=*/true, /*return_inverse=*/true);
  const int64_t split = ids.size(0) * 9 / 10;
  Gpt model(alphabet.size(0));
  if (run.load) {
    stoker::load_weights(model, *run.load);
    std::cout << "held-out loss as loaded: " << held_out_loss(model, ids.slice(0, split)) << '\n';
  }

  const auto start = std::chrono::steady_clock::now();
  train(model, ids.slice(0, 0, split), run);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::cout << "held-out loss: " << held_out_loss(model, ids.slice(0, split)) << " after "
            << seconds.count() << " s\n";
  if (run.save) stoker::save_weights(model, *run.save);
  return true;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return example::status_of([&] { return example::run_with(argc, argv); });
}
