// Trains a small byte-level GPT on a text file:  gpt TEXT_FILE [UPDATES]

#include "gpt.h"

#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <iomanip>
#include <string>

namespace example {
namespace {

constexpr int64_t kBatch = 16;
constexpr int64_t kBytes = 256;

Tensor next_byte_loss(const std::shared_ptr<Gpt>& model, const stoker::Tree& batch) {
  return model->loss(batch);
}

std::string generate(Gpt& model, Tensor ids, int length) {
  const torch::NoGradGuard no_grad;
  std::string text;
  for (int i = 0; i < length; ++i) {
    const Tensor next = (model.forward(ids).select(1, -1) / 0.7).softmax(-1).multinomial(1);
    text += static_cast<char>(next.item<int64_t>());
    ids = torch::cat({ids, next}, 1).slice(1, -kContext);
  }
  return text;
}

bool run(const char* path, int updates) {
  torch::manual_seed(0);
  const Tensor ids = read_bytes(path);
  const auto make_model = [] { return std::make_shared<Gpt>(kBytes); };
  const auto make_optimizer = [](const std::vector<Tensor>& parameters) {
    return torch::optim::AdamW(parameters, 2e-3);
  };

  const auto model = make_model();
  auto optimizer = make_optimizer(model->parameters());
  stoker::Accelerator accelerator(model, optimizer);
  for (int update = 1; update <= updates; ++update) {
    const Tensor loss = accelerator.step(random_batch(ids, kBatch), [&](const stoker::Tree& batch) {
      return next_byte_loss(model, batch);
    });
    if (update == 1 || update % std::max(1, updates / 10) == 0) {
      std::cout << "update " << std::setw(5) << update << "  loss " << loss.item<float>() << '\n'
                << std::flush;
    }
  }

  {
    const auto scope = accelerator.scope();
    const Tensor prompt = ids.slice(0, 0, 16).unsqueeze(0).to(accelerator.device());
    std::cout << "\nA sample of what it writes:\n\n" << generate(*model, prompt, 400) << "\n\n";
  }
  const std::vector<stoker::Tree> batches{random_batch(ids, kBatch), random_batch(ids, kBatch),
                                          random_batch(ids, kBatch)};
  return stoker::verify(make_model, make_optimizer, batches, next_byte_loss).ok;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: gpt TEXT_FILE [UPDATES]\n";
    return 2;
  }
  return example::status_of(
      [&] { return example::run(argv[1], argc == 3 ? std::stoi(argv[2]) : 1500); });
}
