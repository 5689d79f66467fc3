// Stands in for libnvrtc: the "cubin" is a shared object from the host's C++ compiler, behind its
// length. The version changes with the emulator, so the product's kernel cache serves it too.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace {

namespace fs = std::filesystem;

constexpr int COMPILATION_FAILED = 6;
constexpr int ARCHITECTURE = 75;

// The device faults on misaligned and stray accesses that the host would let pass.
constexpr char FLAGS[] =
    " -std=c++17 -O1 -g1 -shared -fPIC -nostartfiles -fvisibility=hidden -fno-strict-aliasing"
    " -ffp-contract=off -fno-threadsafe-statics -Wl,-Bsymbolic -Werror=return-type"
    " -fsanitize=alignment,bounds,shift-exponent -fsanitize-undefined-trap-on-error";

struct Program {
  std::string name, log, cubin;
  std::map<std::string, std::string> files;
};

std::string read(const fs::path& path) {
  std::stringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

fs::path own_folder() {
  Dl_info self;
  dladdr(FLAGS, &self);
  return fs::absolute(self.dli_fname).parent_path();
}

// Exports an entry for each `KERNEL(...) name(` that starts a line, and each `__global__ void
// name(`.
std::string entries(const std::string& source) {
  std::string text;
  for (auto [opening, last] : {std::pair("\nKERNEL(", ')'), std::pair("__global__ void", 'd')}) {
    for (size_t at = 0; (at = source.find(opening, at)) != source.npos;) {
      size_t start = source.find_first_not_of(" \n", source.find(last, at) + 1);
      at = source.find('(', start);
      std::string name = source.substr(start, at - start);
      text += "\nextern \"C\" __attribute__((visibility(\"default\"))) const emulator::Entry " +
              name + "_entry = emulator::entry<" + name + ">();";
    }
  }
  return text;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = VERSION, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* architectures) { return *architectures = ARCHITECTURE, 0; }

int nvrtcCreateProgram(Program** created, const char* source, const char* name, int count,
                       const char* const* headers, const char* const* names) {
  Program* program = *created = new Program{name, "", "", {{name, source + entries(source)}}};
  for (int i = 0; i < count; i++) program->files[names[i]] = headers[i];
  program->files["ptx.cuh"] = read(own_folder() / "ptx.cuh");
  program->files["cuda.h"] = read(own_folder() / "cuda.h");
  program->files["abi.h"] = read(own_folder() / "abi.h");
  return 0;
}

int nvrtcCompileProgram(Program* program, int, const char* const*) {
  std::string folder = fs::temp_directory_path() / "emulator-XXXXXX";
  if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
  for (auto& [name, text] : program->files) std::ofstream(fs::path(folder) / name) << text;
  std::string command = "cd '" + folder + "' && " COMPILER + FLAGS + " -include cuda.h -x c++ " +
                        program->name + " -o module.so >log 2>&1";
  int status = std::system(command.c_str());
  std::string object = read(fs::path(folder) / "module.so");
  size_t size = object.size();
  program->cubin = std::string(reinterpret_cast<char*>(&size), sizeof size) + object;
  program->log = read(fs::path(folder) / "log") + '\0';
  fs::remove_all(folder);
  return status ? COMPILATION_FAILED : 0;
}

int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* to) { return program->cubin.copy(to, ~size_t(0)), 0; }
int nvrtcGetPTXSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetPTX(Program* program, char* to) { return nvrtcGetCUBIN(program, to); }
int nvrtcGetProgramLogSize(Program* program, size_t* size) {
  return *size = program->log.size(), 0;
}
int nvrtcGetProgramLog(Program* program, char* to) { return program->log.copy(to, ~size_t(0)), 0; }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
}
