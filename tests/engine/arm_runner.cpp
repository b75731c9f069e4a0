// The file conventions of ExecuTorch's executor_runner, on the libraries that its wheel ships.
#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/runtime.h>

#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

using namespace executorch;

int main(int argc, char** argv) {
  std::map<std::string, std::string> flags{{"--num_executions", "1"}};
  for (int i = 1; i < argc; i++) {
    const std::string flag = argv[i];
    flags[flag.substr(0, flag.find('='))] = flag.substr(flag.find('=') + 1);
  }
  runtime::runtime_init();
  extension::Module module(
      flags["--model_path"], extension::Module::LoadMode::File, std::make_unique<etdump::ETDumpGen>());
  const auto meta = module.method_meta("forward");
  if (!meta.ok()) return 2;

  std::vector<extension::TensorPtr> tensors;
  std::vector<runtime::EValue> inputs;
  std::stringstream paths(flags["--inputs"]);
  for (std::string path; std::getline(paths, path, ',');) {
    const auto info = meta->input_tensor_meta(inputs.size());
    tensors.push_back(extension::empty({info->sizes().begin(), info->sizes().end()}, info->scalar_type()));
    std::ifstream file(path, std::ios::binary);
    if (!file.read(tensors.back()->mutable_data_ptr<char>(), info->nbytes())) return 3;
    inputs.emplace_back(*tensors.back());
  }

  for (int left = std::stoi(flags["--num_executions"]); left > 0; left--) {
    const auto outputs = module.forward(inputs);
    if (!outputs.ok()) {
      std::cerr << "The program does not load or run: error " << int(outputs.error()) << "\n";
      return 4;
    }
    for (size_t i = 0; i < outputs->size(); i++) {
      const auto& tensor = outputs->at(i).toTensor();
      std::ofstream(flags["--output_file"] + "-" + std::to_string(i) + ".bin", std::ios::binary)
          .write(tensor.const_data_ptr<char>(), tensor.nbytes());
    }
  }
  if (flags.count("--etdump_path")) {
    const auto dump = static_cast<etdump::ETDumpGen*>(module.event_tracer())->get_etdump_data();
    std::ofstream(flags["--etdump_path"], std::ios::binary).write(static_cast<char*>(dump.buf), dump.size);
  }
}
