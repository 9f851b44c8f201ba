// A C++ program that trains the same model on any mesh, for Python's tests to launch.
//
//   ranks MESH RUN_DIR

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <iostream>

#include "stoker/core/errors.h"
#include "stoker/stoker.h"

namespace {

namespace distributed = stoker::distributed;
using torch::Tensor;
using torch::nn::Linear;

struct Model : torch::nn::Module {
  Tensor loss(const stoker::Tree& batch) {
    const stoker::Tree own = distributed::shard_sequence(batch);
    Tensor x = words(own[0].tensor());
    const Tensor heads = x.unflatten(-1, {4, 8}).transpose(1, 2);
    x = x + torch::scaled_dot_product_attention(heads, heads, heads, {}, 0, true)
                .transpose(1, 2)
                .flatten(2);
    x = x + stoker::block(down, torch::gelu(stoker::block(up, x)));
    return torch::cross_entropy_loss(head(x + experts(x)).flatten(0, 1), own[1].tensor().flatten());
  }

  torch::nn::Embedding words = register_module("words", torch::nn::Embedding(64, 32));
  Linear up = register_module("up", Linear(32, 96));
  Linear down = register_module("down", Linear(96, 32));
  distributed::MixtureOfExperts experts =
      register_module("experts", distributed::MixtureOfExperts(32, 24, 4));
  Linear head = register_module("head", Linear(32, 64));
};

void train(const std::string& mesh, const std::string& run_dir) {
  torch::manual_seed(0);
  Model model;
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  const std::vector<std::string> rules{"^(words|up|head) -> tp,None", "^down -> None,tp"};
  stoker::Accelerator accelerator(model, optimizer,
                                  {.dtype = "fp32",
                                   .gradient_checkpointing = true,
                                   .mesh = mesh,
                                   .partition_rules = rules,
                                   .verbose = false,
                                   .distributed_timeout = 60});
  const stoker::Tree samples{torch::randint(64, {24, 8}), torch::randint(64, {24, 8})};
  const auto loader = stoker::tensor_batches(
      samples, {.batch_size = 8 / accelerator.data_ranks(), .shuffle = true});
  stoker::Trainer(std::move(accelerator),
                  {.train_loader = loader,
                   .forward_fn = [&](const stoker::Tree& batch) { return model.loss(batch); }},
                  {.epochs = 2, .run_dir = run_dir})
      .fit();
}

}  // namespace

int main(int count, char** words) {
  try {
    const std::vector<std::string> arguments(words, words + count);
    train(arguments.at(1), arguments.at(2));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << stoker::message_of(error) << '\n';
    return 1;
  }
}
