#include "bridge/compatibility.h"

#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <mxnet/base.h>

#include <cstring>
#include <fstream>

#include "bridge/abi.h"
#include "bridge/services.h"

namespace mxop {
namespace {

// The facts that decide the binary interface. cmake/MXNetHost.cmake reads the same ones.
struct Host {
  int version;
  bool built_by_gcc48, cxx11_strings, int64_sizes;

  std::string Describe() const {
    return Text("MXNet ", version / 10000, ".", version / 100 % 100, ".", version % 100, " (",
                built_by_gcc48 ? "GCC 4.8" : "a compiler after GCC 4.8", ", ",
                cxx11_strings ? "C++11" : "pre-C++11", " strings, ", int64_sizes ? 64 : 32,
                "-bit sizes)");
  }
};

// A section of an ELF file, or nothing if it cannot be read.
std::string ReadSection(const char* path, const char* name) {
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](void* target, std::size_t offset, std::size_t bytes) {
    return static_cast<bool>(file.seekg(offset).read(static_cast<char*>(target), bytes));
  };
  const auto contents = [&](const Elf64_Shdr& section) {
    std::string bytes(section.sh_size, '\0');
    return read(bytes.data(), section.sh_offset, bytes.size()) ? bytes : std::string();
  };
  Elf64_Ehdr header;
  if (!read(&header, 0, sizeof(header)) || header.e_shstrndx >= header.e_shnum) return "";
  std::vector<Elf64_Shdr> sections(header.e_shnum);
  if (!read(sections.data(), header.e_shoff, sections.size() * sizeof(Elf64_Shdr))) return "";
  const std::string names = contents(sections[header.e_shstrndx]);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_name < names.size() && std::strcmp(&names[section.sh_name], name) == 0) {
      return contents(section);
    }
  }
  return "";
}

// Returns the address of one of MXNet's functions, or null.
//
// A plugin for a libmxnet.so without a SONAME is not linked to it (see cmake/Plugin.cmake), and
// Python loads MXNet privately. Its symbols are then made global, before the first call binds one.
// So the plugin may call MXNet's functions, but not take their addresses, which are bound at once.
void* FindHost() {
  constexpr const char* kLandmark = "MXGetVersion";
  if (void* linked = dlsym(RTLD_DEFAULT, kLandmark)) return linked;
  std::vector<std::string> loaded;
  const auto add = [](dl_phdr_info* library, std::size_t, void* paths) {
    static_cast<std::vector<std::string>*>(paths)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add, &loaded);
  for (const std::string& path : loaded) {
    void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    void* landmark = dlsym(handle, kLandmark);
    dlclose(handle);
    Dl_info owner;
    if (landmark != nullptr && dladdr(landmark, &owner) != 0) {
      dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
      return landmark;
    }
  }
  return nullptr;
}

Host RunningHost(int version) {
  Dl_info library;
  Require(dladdr(FindHost(), &library) != 0, "libmxnet.so is not loaded");
  // Each compiler that contributed an object is listed, the one behind the C runtime included.
  const std::string compilers = ReadSection(library.dli_fname, ".comment");
  const auto count = [&](const std::string& part) {
    int found = 0;
    for (std::size_t at = 0; (at = compilers.find(part, at)) != std::string::npos; ++at) ++found;
    return found;
  };
  const bool only_gcc48 =
      count("GCC: ") > 0 && count("GCC: ") == count(") 4.8.") && count("clang") == 0;
  const bool old_strings = dlsym(RTLD_DEFAULT, "_ZN4nnvm2Op3GetERKSs") != nullptr;  // Op::Get
  return {version, only_gcc48, !old_strings, HostHasFeature("INT64_TENSOR_SIZE")};
}

// Has the host build a node, and looks for its parts where the mirrors in abi.h expect them.
bool MirrorsMatch() {
  const Attributes attributes = {{"scalar", "3"}};
  const nnvm::ObjectPtr node = abi::NewNode("_plus_scalar", attributes);
  const abi::Node& view = abi::View(*node);
  // In this order, nothing is dereferenced before its neighbours have been seen in place.
  return view.attrs.op == nnvm::Op::Get("_plus_scalar") && view.attrs.subgraphs.empty() &&
         view.inputs.empty() && view.control_deps.empty() && view.info.empty() &&
         !view.attrs.parsed.empty() && abi::Items(view.attrs.dict) == attributes;
}

}  // namespace

void RequireCompatibleHost(int running_version) {
  constexpr const char* kCure =
      "To rebuild it for this MXNet, run `pip install .` in the mxop_ext sources";
  const std::string built_for =
      Host{MXNET_VERSION, MXOP_HOST_GCC48, _GLIBCXX_USE_CXX11_ABI, MSHADOW_INT64_TENSOR_SIZE}
          .Describe();
  const std::string running = RunningHost(running_version).Describe();
  Require(built_for == running, "this library was built for ", built_for, ", but was loaded into ",
          running, ". ", kCure);
  Require(MirrorsMatch(), "the graph nodes of this ", running,
          " do not have the layout that the library was built for. ", kCure);
}

}  // namespace mxop
