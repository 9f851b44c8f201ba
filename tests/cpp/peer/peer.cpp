// A small C++ training program, which Python's tests run, kill and exchange files with.
//
//   peer fit RUN_DIR DATA OPTIMIZER UPDATES OUT   trains on DATA's "x" and "y", and saves the
//   weights peer load FILE OUT                            loads weights, prints the keys' report,
//   and saves them

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <iostream>

#include "stoker/core/errors.h"
#include "stoker/stoker.h"

namespace {

using torch::Tensor;

/// tests/helpers/runs.py has its twin.
struct Model : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    return second(torch::dropout(torch::relu(norm(first(x))), 0.2, is_training()));
  }

  torch::nn::Linear second = register_module("second", torch::nn::Linear(33, 5));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(33));
  torch::nn::Linear first = register_module("first", torch::nn::Linear(12, 33));
};

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::string& name, Model& model) {
  namespace optim = torch::optim;
  if (name == "lion") return std::make_unique<stoker::Lion>(model.parameters());
  if (name == "rmsprop") return std::make_unique<optim::RMSprop>(model.parameters(), 1e-2);
  if (name == "adamw") return std::make_unique<optim::AdamW>(model.parameters(), 1e-2);
  return std::make_unique<optim::SGD>(model.parameters(), optim::SGDOptions(1e-2).momentum(0.9));
}

void fit(Model& model, const std::vector<std::string>& arguments) {
  const stoker::State data = stoker::read_weights(arguments.at(2));
  const stoker::Tree samples{data["x"].tensor(), data["y"].tensor()};
  const auto optimizer = make_optimizer(arguments.at(3), model);
  stoker::LRSchedule schedule = stoker::create_cosine_schedule(*optimizer, 5, 1000);
  stoker::EMA ema(model, 0.9);
  stoker::Trainer trainer(
      {model, *optimizer, {.grad_accum_steps = 2}, {.scheduler = schedule, .ema = &ema}},
      {.train_loader = stoker::tensor_batches(samples, {.batch_size = 8, .shuffle = true}),
       .val_loader = stoker::tensor_batches(samples, {.batch_size = 32}),
       .forward_fn =
           [&](const stoker::Tree& batch) {
             return torch::cross_entropy_loss(model.forward(batch[0]), batch[1]);
           }},
      {.max_updates = std::stoi(arguments.at(4)),
       .run_dir = arguments.at(1),
       .save_every = 5,
       .log_every = 2});
  trainer.add_logger(std::make_shared<stoker::TensorBoardLogger>());
  trainer.fit();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    torch::manual_seed(0);
    Model model;
    if (arguments.at(0) == "fit") {
      fit(model, arguments);
    } else {
      std::cout << stoker::load_weights(model, arguments.at(1), /*strict=*/false).text() << '\n';
    }
    stoker::save_weights(model, arguments.back());
    return 0;
  } catch (const stoker::Stopped& stopped) {
    return 128 + stopped.signal();
  } catch (const std::exception& error) {
    std::cerr << stoker::message_of(error) << '\n';
    return 1;
  }
}
