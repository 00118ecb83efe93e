// The way to site/emulated_chip, in the Python that has loaded torch_npu.
#include "emulator.h"

// From Python's stable ABI. Declaring them here spares a machine Python's headers.
extern "C" {
struct PyObject;
int PyGILState_Check();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
PyObject* PyImport_ImportModule(const char*);
PyObject* PyObject_CallMethod(PyObject*, const char*, const char*, ...);
const char* PyUnicode_AsUTF8AndSize(PyObject*, long*);
void Py_DecRef(PyObject*);
void PyErr_Print();
}

std::string run_on_chip(const std::string& call) {
  const int earlier = PyGILState_Ensure();
  // Python's lock guards it. A guarded static would deadlock, since an import gives that lock up.
  static PyObject* chip = nullptr;
  if (!chip) chip = PyImport_ImportModule("emulated_chip.calls");
  PyObject* returned = chip ? PyObject_CallMethod(chip, "run", "s", call.c_str()) : nullptr;
  const std::string error = returned ? PyUnicode_AsUTF8AndSize(returned, nullptr) : "The emulated chip has failed.";
  if (!returned) PyErr_Print();
  Py_DecRef(returned);
  PyGILState_Release(earlier);
  return error;
}

void without_gil(const std::function<void()>& waiting) {
  void* state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  waiting();
  if (state) PyEval_RestoreThread(state);
}
