#include <gtest/gtest.h>

#include <fstream>

#include "stoker/accelerator.h"
#include "stoker/arguments.h"
#include "stoker/optim/optimizer_config.h"

namespace stoker {
namespace {

struct Run {
  std::string name = "run";
  double learning_rate = 1e-3;
  std::optional<int64_t> limit = 5;
  std::optional<bool> resume;

  static const OptionTable<Run>& options() {
    static const OptionTable<Run> table{{"name", &Run::name},
                                        {"learning_rate", &Run::learning_rate},
                                        {"limit", &Run::limit, at_least(1)},
                                        {"resume", &Run::resume}};
    return table;
  }
};

struct ArgumentsTest : testing::Test {
  ArgumentsTest() { parser.add(run).add(config, "accelerator").add(optimizer, "optimizer"); }
  ~ArgumentsTest() override { std::filesystem::remove(file); }

  std::string saved(const std::string& text) const {
    std::ofstream(file) << text;
    return file;
  }

  void expect_error(const std::vector<std::string>& words, const std::string& part) const {
    try {
      ADD_FAILURE() << part << parser.parse(words);
    } catch (const c10::ValueError& error) {
      EXPECT_NE(error.msg().find(part), std::string::npos) << error.msg();
    }
  }

  std::string file = testing::TempDir() + "stoker_run.json";
  stoker::Run run;
  AcceleratorConfig config;
  OptimizerConfig optimizer;
  ArgumentParser parser;
};

TEST_F(ArgumentsTest, FlagsAreReadByTheirOptionsTypes) {
  ASSERT_TRUE(parser.parse({"--name", "010", "--Learning_rate", "-3e-4", "--limit=None", "--resume",
                            "False", "--accelerator.dtype", "bf16", "fp32", "--accelerator.tf32",
                            "off", "--no-accelerator.verbose", "--accelerator.no_compile",
                            "--accelerator.deterministic", "--optimizer.betas", "0.8", "0.9"}));
  EXPECT_EQ(run.name, "010");
  EXPECT_EQ(run.learning_rate, -3e-4);
  EXPECT_FALSE(run.limit);
  EXPECT_EQ(run.resume, false);
  EXPECT_EQ(to_text(config.dtype), "['bf16', 'fp32']");
  EXPECT_EQ(config.compile, OptionValue(false));
  EXPECT_TRUE(config.deterministic && config.tf32 == false && !config.verbose);
  EXPECT_EQ(optimizer.options, OptionValues({{"betas", Numbers{0.8, 0.9}}}));
}

TEST_F(ArgumentsTest, FlagsWinOverAFileAsPeopleSaveIt) {
  const std::string text =
      "\xef\xbb\xbf{\"Learning-Rate\": 1, \"limit\": 2,\r\n"
      R"("accelerator": {"kernels": false}, "accelerator.grad_accum_steps": 4,)"
      R"("optimizer": {"name": "lion", "scheduler": {"steps": 9}}})";
  ASSERT_TRUE(parser.parse({"--limit", "1_000", "--config", saved(text)}));
  EXPECT_EQ(run.learning_rate, 1);
  EXPECT_EQ(run.limit, 1000);
  EXPECT_TRUE(!config.kernels && config.grad_accum_steps == 4);
  EXPECT_EQ(optimizer.to_json(),
            OptimizerConfig::from_json(R"({"name": "lion", "scheduler": {"steps": 9}})").to_json());
}

TEST_F(ArgumentsTest, AMistakeIsNamedAndChangesNothing) {
  expect_error({"--lerning-rate", "1"}, "did you mean 'learning_rate'");
  expect_error({"--name"}, "--name: it needs a value");
  expect_error({"--no-resume", "1"}, "takes no value");
  expect_error({"stray"}, "'stray' follows no flag");
  expect_error({"--name", "a", "--accelerator.grad-accum-steps", "0"}, "1 or more");
  expect_error({"--name", "a", "--optimizer.momentum", "0.9"}, "unknown option 'momentum'");
  expect_error({"--config", file}, file + ": there is no such file");
  expect_error({"--config", saved(R"({"accelerator": {"tf32": 1}})")}, file + ": accelerator.tf32");
  expect_error({"--config", saved(R"({"acelerator": {}})")}, "did you mean 'accelerator'");
  expect_error({"--config", saved(R"({"learning-rate": 1, "learning_rate": 1})")}, "twice");
  expect_error({"--config", saved(std::string(100'000, '['))}, "nested more than 64");
  EXPECT_EQ(run.name, "run");
  EXPECT_THROW(parser.add(run), c10::ValueError);
}

TEST_F(ArgumentsTest, HelpIsPrintedInPlaceOfParsing) {
  testing::internal::CaptureStdout();
  const std::array argv{"program", "--name", "a", "-h"};
  EXPECT_FALSE(parser.parse(argv.size(), argv.data()));
  EXPECT_NE(testing::internal::GetCapturedStdout().find("--[no-]accelerator.verbose"),
            std::string::npos);
  EXPECT_EQ(run.name, "run");
}

}  // namespace
}  // namespace stoker
