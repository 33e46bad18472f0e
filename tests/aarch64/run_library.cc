// run_library LIBRARY INPUTS OUTPUTS: calls `main` on TVM's stock runtime, with no Python.
// Both parameter files are keyed by position.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <string>
#include <vector>

using namespace tvm::ffi;

int main(int, char** argv) {
  auto vm = (*Module::LoadFromFile(argv[1])->GetFunction("vm_load_executable"))().cast<Module>();
  const int first_device = 0, pooled = 2;
  (*vm->GetFunction("vm_initialization"))(int{kDLCPU}, first_device, pooled);

  auto load = Function::GetGlobalRequired("runtime.LoadParamsFromFile");
  auto named = load(String(argv[2])).cast<Map<String, Tensor>>();
  std::vector<Tensor> inputs;
  while (inputs.size() < named.size()) inputs.push_back(named.at(std::to_string(inputs.size())));
  std::vector<AnyView> arguments(inputs.begin(), inputs.end());
  Any results;
  vm->GetFunction("main").value().CallPacked(arguments.data(), arguments.size(), &results);

  Map<String, Tensor> outputs;
  for (Tensor tensor : results.cast<Array<Tensor>>()) {
    outputs.Set(std::to_string(outputs.size()), tensor);
  }
  Function::GetGlobalRequired("runtime.SaveParamsToFile")(outputs, String(argv[3]));
}
