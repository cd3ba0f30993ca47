#include "python.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "aliases.h"

// Declared here, so that building needs no Python headers.
extern "C" {
int Py_IsInitialized();
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
void* PyEval_GetFrame();
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void* PyObject_GetAttrString(void*, const char*);
const char* PyUnicode_AsUTF8(void*);
void PyErr_Clear();
void Py_IncRef(void*);
void Py_DecRef(void*);
}

namespace sim {
namespace {

std::string file_of(void* frame) {
  void* code = PyFrame_GetCode(frame);
  void* name = PyObject_GetAttrString(code, "co_filename");
  const char* text = name ? PyUnicode_AsUTF8(name) : nullptr;
  if (text == nullptr) PyErr_Clear();
  std::string file = text ? text : "";
  Py_DecRef(name);
  Py_DecRef(code);
  return file;
}

// FSDP2's own lines are worth showing; those of the rest of torch and of the harness are not.
bool is_telling(const std::string& file) {
  auto has = [&](const char* part) { return file.find(part) != std::string::npos; };
  if (has("/torch/distributed/fsdp/")) return true;
  return !has("/torch/") && !has("/shardcheck/world/") && !has("/shardcheck/translation/") &&
         !has("/shardcheck/compat/") && !has("/shardcheck/adoption/children/") &&
         !has("/shardcheck_sim/");
}

}  // namespace

WithoutGil::WithoutGil()
    : thread_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}

WithoutGil::~WithoutGil() {
  if (thread_ != nullptr) PyEval_RestoreThread(thread_);
}

c10::IValue call_python(const char* op, torch::jit::Stack stack) {
  c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").redispatchBoxed(kHostKeys, &stack);
  return stack.empty() ? c10::IValue() : stack.back();
}

std::string python_line() {
  if (!Py_IsInitialized() || PyGILState_GetThisThreadState() == nullptr) return "";
  int state = PyGILState_Ensure();
  std::string line;
  void* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame != nullptr) {
    std::string file = file_of(frame);
    if (is_telling(file)) line = file + ":" + std::to_string(PyFrame_GetLineNumber(frame));
    void* caller = line.empty() ? PyFrame_GetBack(frame) : nullptr;
    Py_DecRef(frame);
    frame = caller;
  }
  PyGILState_Release(state);
  return line;
}

}  // namespace sim
