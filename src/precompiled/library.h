// The costly headers that most batches of the library include. Each batch still instantiates the
// templates that these use, so a header that few need does not belong here.

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <ranges>
